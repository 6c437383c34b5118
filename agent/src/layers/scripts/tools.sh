#!/bin/sh
# Puts the pinned Node and package manager, and pnpm's settings, in HOME.
# PATH starts with ~/.testbed/bin and ~/.testbed/node.
set -eu
manager=$1 store=$2 version=$3 node=$4
tools=$HOME/.testbed
export npm_config_cache=/tmp/npm NODE_DISABLE_COMPILE_CACHE=1
# Browsers and dependencies are built apart and then stacked. A folder that both made would show only one's files.
mkdir -p "$tools/bin" "$HOME/.cache/ms-playwright"
cd "$tools"

has() { command -v "$1" >/dev/null; }

if [ -n "$node" ]; then
    case "$(node --version 2>/dev/null || :)." in
    "v$node".*) ;;
    *)
        if has mise; then
            MISE_CACHE_DIR=/tmp/mise mise install "node@$node"
            installed=$(MISE_CACHE_DIR=/tmp/mise mise where "node@$node")
            ln -s "$installed/bin" node
        else
            echo "testbed: the project pins Node $node, but the image has no mise to install it: using the image's Node" >&2
        fi
        ;;
    esac
fi
hash -r
has node || { echo "testbed: the image has no Node" >&2; exit 1; }

if [ -n "$version" ]; then
    present=$("$manager" --version 2>/dev/null || :)
    [ "$present" = "$version" ] || wanted=$manager@$version
else
    has "$manager" || wanted=$manager
fi
if [ -n "${wanted-}" ]; then
    npm install --global --prefix "$tools" --no-audit --no-fund --no-update-notifier --loglevel error "$wanted"
fi

# In files, because turbo hides variables from its tasks. pnpm 10 reads the first, later versions the second.
mkdir -p "$HOME/.config/pnpm"
cat >"$HOME/.config/pnpm/rc" <<END
store-dir=$store/store
cache-dir=$store/cache
package-import-method=copy
verify-deps-before-run=false
update-notifier=false
END
cat >"$HOME/.config/pnpm/config.yaml" <<END
storeDir: $store/store
cacheDir: $store/cache
packageImportMethod: copy
verifyDepsBeforeRun: false
updateNotifier: false
END
