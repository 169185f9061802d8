# shellcheck shell=bash
# Remembers what has passed, in the file that KBUNDLE_PASSED names. Without one, everything runs.

# A name for the working tree's exact content, and for the variables that change what the tests do.
tree_key() {
  local index tree name status=0
  index=$(mktemp -u)
  tree=$(cd "$(git rev-parse --show-toplevel)" && GIT_INDEX_FILE=$index git add --all && GIT_INDEX_FILE=$index git write-tree) || status=1
  rm -f "$index"
  [ $status = 0 ] || return 1
  for name in KBUNDLE_{FAULT_SEED,HISTORY_SEED}; do tree+=" ${!name:-}"; done
  sha256sum <<<"$tree" | cut -c1-16
}

has_passed() { [ -n "${KBUNDLE_PASSED:-}" ] && grep -qsxF -- "$1" "$KBUNDLE_PASSED"; }

check_unchanged() {
  [ -z "${KBUNDLE_PASSED:-}" ] || [ "$(tree_key)" = "${KBUNDLE_PASSED##*/}" ] ||
    { echo 'The tree has changed during this run. Run it again.' >&2 && return 1; }
}

note_passed() { [ -z "${KBUNDLE_PASSED:-}" ] || { check_unchanged && echo "$1" >>"$KBUNDLE_PASSED"; }; }
