# shellcheck shell=bash
# Takes packages from Debian's testing suite.
# shellcheck source=tests/setup/debian.sh
. "$(dirname "$0")/../debian.sh"

# forky VARIANT PACKAGES DIRECTORY
forky() {
  local source dates
  source=$(apt_source forky)
  # forky's index expires within a week. This machine's apt knows whether its mirror may be older.
  dates=$(apt-config dump Acquire::Check-Valid-Until Acquire::Check-Date)
  mmdebstrap --quiet --mode=root --variant="$1" --include="$2" --dpkgopt=force-unsafe-io \
    ${dates:+"--aptopt=$dates"} forky "$3" "$source"
}
