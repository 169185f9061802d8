# shellcheck shell=bash
# Takes packages from the Debian archive that this machine's apt uses.

keyring=/usr/share/keyrings/debian-archive-keyring.gpg

# apt_source SUITE
apt_source() {
  local archive
  # shellcheck disable=SC2016 # apt expands it
  archive=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  if [ -z "$archive" ]; then
    echo "apt knows no Debian archive: the lab needs a Debian machine, after 'apt-get update'" >&2
    return 1
  fi
  echo "deb [signed-by=$keyring] $archive $1 main"
}

# bootstrap VARIANT PACKAGES DIRECTORY
bootstrap() {
  local source
  source=$(apt_source bookworm)
  mmdebstrap --quiet --mode=root --variant="$1" --include="$2" --dpkgopt=force-unsafe-io bookworm "$3" "$source"
  rm -rf "$3"/usr/share/{doc,info,locale,man} "$3"/usr/lib/*/gconv
}
