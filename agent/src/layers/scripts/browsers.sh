#!/bin/sh
# Puts the browsers of each given version of Playwright in HOME. Those that the image has are linked.
set -eu
versions=$1
shift
browsers=$HOME/.cache/ms-playwright
for browser in "${PLAYWRIGHT_BROWSERS_PATH:-/nonexistent}"/*; do
    [ ! -d "$browser" ] || ln -s "$browser" "$browsers/"
done

export PLAYWRIGHT_BROWSERS_PATH="$browsers" PLAYWRIGHT_SKIP_BROWSER_GC=1
export npm_config_cache=/tmp/npm npm_config_update_notifier=false NODE_DISABLE_COMPILE_CACHE=1
for version in $versions; do
    npx --yes "playwright-core@$version" install "$@"
done
