# shellcheck shell=bash
# Remembers what has passed, in the file that KBUNDLE_PASSED names. Without one, everything runs.

# A name for the working tree's exact content, and for the variables that change what the tests do.
tree_key() {
  local index name
  index=$(mktemp -u)
  {
    GIT_INDEX_FILE=$index git add --all
    GIT_INDEX_FILE=$index git write-tree
    for name in KBUNDLE_{BIN,UPSTREAM,SCENARIO,FAULT_SEED,HISTORY_SEED}; do echo "${!name:-}"; done
    [ -z "${KBUNDLE_BIN:-}" ] || sha256sum <"$KBUNDLE_BIN"
  } | sha256sum | cut -c1-16
  rm -f "$index"
}

has_passed() { [ -n "${KBUNDLE_PASSED:-}" ] && grep -qsxF -- "$1" "$KBUNDLE_PASSED"; }

note_passed() { [ -z "${KBUNDLE_PASSED:-}" ] || echo "$1" >>"$KBUNDLE_PASSED"; }
