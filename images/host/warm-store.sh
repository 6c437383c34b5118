#!/bin/bash
# Fills a pnpm store from a lockfile, as the jobs' user and with no script of any package run.
#
# Usage: warm-store.sh IMAGE FOLDER_WITH_LOCKFILE DESTINATION
set -euo pipefail
image=$1 project=$2 destination=$3

install -d -o 1000 -g 1000 "$destination"
docker run --rm --user 1000:1000 --cap-drop ALL --env HOME=/tmp --workdir /tmp \
  --volume "$project/pnpm-lock.yaml:/tmp/pnpm-lock.yaml:ro" --volume "$destination:/warm" \
  "$image" pnpm fetch --ignore-scripts --ignore-pnpmfile --store-dir /warm/store
