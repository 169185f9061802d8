# shellcheck shell=sh
# Runs as root on a host and becomes the agent. It reads from kbundle only after asking,
# so nothing meant for the agent ends up in the shell's buffer.
marker=$1 store=$2 agents=$3 PATH=$4
export PATH LC_ALL=C
umask 077
printf '\n%s machine %s\n' "$marker" "$(uname -m)"
read -r digest size || exit

installed=$agents/agent-$digest
if [ "$("$installed" digest 2>/dev/null)" = "$digest" ]; then
  exec "$installed" serve "$marker" "$digest" "$store"
fi

# Nothing has checked yet who can write to the store, so only a checked copy runs.
take_staged() {
  staged=$store/store-v1/agent
  [ -f "$staged" ] && head -c "$size" "$staged" >"$agent" && [ "$(sha256sum <"$agent")" = "$digest  -" ]
} 2>/dev/null

receive() {
  if command -v gzip >/dev/null; then form=gzip unpack='gzip -dc'; else form=plain unpack=cat; fi
  printf '\n%s send %s\n' "$marker" "$form"
  read -r length && printf '\n%s go\n' "$marker" &&
    head -c "$length" | $unpack >"$agent" && [ "$(wc -c <"$agent")" -eq "$size" ]
}

# With a program, since fapolicyd lets scripts run anywhere. 126 is the shell's status for one that it may not start.
may_run() {
  cat /bin/sh >"$agent" && chmod 700 "$agent" && { "$agent" -c : || [ $? -ne 126 ]; }
}

# Memory first: that leaves nothing behind, and works on a full disk. Any of these may be noexec.
for parent in /run /dev/shm /opt /var/lib /usr/local /root; do
  directory=$(mktemp -d "$parent/.kbundle.XXXXXX" 2>/dev/null) || continue
  agent=$directory/kbundle-agent
  if may_run; then
    trap 'rm -rf "$directory"' EXIT
    trap exit HUP INT PIPE TERM
    take_staged || receive || exit
    "$agent" --version >/dev/null || exit
    exec "$agent" serve "$marker" "$digest" "$store" --temporary "$directory"
  fi
  rm -rf "$directory"
done
echo "no directory is both writable and executable: tried /run, /dev/shm, /opt, /var/lib, /usr/local and /root" >&2
