# shellcheck shell=bash
# Writes OCI images into ./registry, in the layout of docker-registry's file system storage.

storage=$PWD/registry/docker/registry/v2
oci=application/vnd.oci.image

sha256() { sha256sum "$1" | cut -d' ' -f1; }

# blob MEDIA_TYPE: stores stdin and prints its descriptor.
blob() {
  local file hash size
  file=$(mktemp -p "$SCRATCH")
  cat >"$file"
  hash=$(sha256 "$file")
  size=$(stat -c %s "$file")
  install -D -m 644 "$file" "$storage/blobs/sha256/${hash:0:2}/$hash/data"
  jq -cn --arg type "$1" --arg hash "$hash" --argjson size "$size" \
    '{mediaType: $type, digest: "sha256:\($hash)", size: $size}'
}

# layer DIRECTORY: stores it as a gzip layer and prints the descriptor, with the diff ID added.
layer() {
  local archive hash
  archive=$(mktemp -p "$SCRATCH")
  tar -C "$1" --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner -cf "$archive" .
  hash=$(sha256 "$archive")
  pigz -n <"$archive" | blob "$oci.layer.v1.tar+gzip" | jq -c --arg hash "$hash" '.diffId = "sha256:\($hash)"'
}

# programs_layer DIRECTORY_IN_IMAGE PROGRAM...
programs_layer() {
  local tree
  tree=$(mktemp -d -p "$SCRATCH")
  chmod 755 "$tree"
  install -D -t "$tree/$1" "${@:2}"
  layer "$tree"
}

# link DIRECTORY DESCRIPTOR...: makes blobs part of a repository.
link() {
  local digest
  for digest in $(jq -r .digest <<<"${*:2}"); do
    mkdir -p "$1/sha256/${digest#*:}"
    printf %s "$digest" >"$1/sha256/${digest#*:}/link"
  done
}

# manifest REPOSITORY PLATFORM RUN_CONFIG LAYER...: prints the manifest's entry for an index.
manifest() {
  local directory=$storage/repositories/$1 platform=$2 run=$3 config entry
  shift 3
  config=$(jq -cs --argjson platform "$platform" --argjson run "$run" '$platform + {
      config: ({Env: ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]} + $run),
      rootfs: {type: "layers", diff_ids: map(.diffId)}
    }' <<<"$*" | blob "$oci.config.v1+json")
  entry=$(jq -s --arg type "$oci.manifest.v1+json" --argjson config "$config" \
    '{schemaVersion: 2, mediaType: $type, config: $config, layers: map(del(.diffId))}' <<<"$*" |
    blob "$oci.manifest.v1+json")
  link "$directory/_layers" "$config" "$@"
  link "$directory/_manifests/revisions" "$entry"
  jq -c --argjson platform "$platform" '.platform = $platform' <<<"$entry"
}

# image REPOSITORY:TAG RUN_CONFIG LAYER...
# The index lists an entry for no platform first, as images with attestations have, so a client must choose.
image() {
  local repository=${1%:*} tag=${1#*:} other native index
  local manifests=$storage/repositories/$repository/_manifests
  other=$(manifest "$repository" '{"os": "unknown", "architecture": "unknown"}' '{}')
  native=$(manifest "$repository" "{\"os\": \"linux\", \"architecture\": \"$ARCH\"}" "${@:2}")
  index=$(jq -s --arg type "$oci.index.v1+json" '{schemaVersion: 2, mediaType: $type, manifests: .}' \
    <<<"$other $native" | blob "$oci.index.v1+json")
  link "$manifests/revisions" "$index"
  link "$manifests/tags/$tag/index" "$index"
  mkdir -p "$manifests/tags/$tag/current"
  jq -j .digest <<<"$index" >"$manifests/tags/$tag/current/link"
}
