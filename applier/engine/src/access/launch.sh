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

# Memory first: that leaves nothing behind, and works on a full disk. Any of these may be noexec.
for parent in /run /dev/shm /opt /var/lib /usr/local /root; do
  directory=$(mktemp -d "$parent/.kbundle.XXXXXX" 2>/dev/null) || continue
  agent=$directory/kbundle-agent
  if echo '#!/bin/sh' >"$agent" && chmod 700 "$agent" && "$agent"; then
    trap 'rm -rf "$directory"' EXIT
    trap exit HUP INT PIPE TERM
    printf '\n%s send\n' "$marker"
    head -c "$size" >"$agent" && [ "$(wc -c <"$agent")" -eq "$size" ] && "$agent" --version >/dev/null || exit
    exec "$agent" serve "$marker" "$digest" "$store" --temporary "$directory"
  fi
  rm -rf "$directory"
done
echo "no directory is both writable and executable: tried /run, /dev/shm, /opt, /var/lib, /usr/local and /root" >&2
