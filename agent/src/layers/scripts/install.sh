#!/bin/sh
# Installs what the lockfile says. With `fetch`, it only fills pnpm's store, and runs nobody's code.
set -eu
manager=$1 store=$2 runtime=$3 mode=${4-install}

if [ "$manager" = npm ]; then
    exec npm ci --no-audit --no-fund --no-update-notifier
fi

# pnpm expands `${TOKEN}` only in the user's own .npmrc. In a container it can reach no variable but those
# that testbed.toml gives to set-up. Other keys stay out: `tokenHelper` would run a program.
if [ "$runtime" = container ] && [ -f .npmrc ]; then
    export NPM_CONFIG_USERCONFIG=/tmp/npmrc
    grep -E '^([^=]*:)?(registry|_authToken|_auth|_password|username) *=.*[$][{]' .npmrc >/tmp/npmrc || :
fi

if [ "$mode" = fetch ]; then
    # Nor does it run another pnpm than the one on PATH.
    export pnpm_config_pm_on_fail=ignore npm_config_manage_package_manager_versions=false
    set -- fetch
    # pnpm 10 cannot fetch a folder that depends on a folder. An install that links nothing can.
    if grep -q 'type: directory' pnpm-lock.yaml && ! grep -q '^pnpmfileChecksum' pnpm-lock.yaml; then
        set -- install --frozen-lockfile
    fi
    exec pnpm "$@" --store-dir "$store" --reporter append-only \
        --config.ignore-scripts=true --config.ignore-pnpmfile=true --config.enable-modules-dir=false
fi
# Never a hard link, through which an edit elsewhere would reach the layer. Nor a clone: the store is on
# another mount, and pnpm 11 fails there instead of falling back.
exec pnpm install --frozen-lockfile --prefer-offline --store-dir "$store" --reporter append-only \
    --config.package-import-method=copy
