#!/bin/sh
# Both ends of the benchmark's baseline. The verbs that start with "box-" run behind sshd.
set -eu
here=${0%/*}
box=$here/box
image='' dependencies=''
# shellcheck source=/dev/null
. "$here/settings"
ssh="ssh -F $here/ssh_config"
install="/box/tools/bin/pnpm install --frozen-lockfile --ignore-scripts"

# JOB NETWORK SCRIPT. One mount holds the job and the store, so that pnpm can clone its files.
contain() {
    docker run --init --name "bench-$1" --network "$2" --volume "$box:/box" --workdir "/box/$1" \
        --env CI=1 --env HOME=/box/home --env pnpm_config_store_dir=/box/store "$image" sh -c "$3"
}

case $1 in
prepare)
    $ssh -fN box </dev/null >/dev/null 2>&1
    rsync -a -e "$ssh" ./ "box:$box/seed/"
    if "$dependencies"; then $ssh box "$0 box-fill"; fi
    ;;
box-fill)
    cp -a --reflink=always "$box/seed" "$box/job-$$"
    trap '"$0" box-clean "job-$$"' EXIT
    pin=$(grep -o '"pnpm@[^"+]*' "$box/seed/package.json" | head -n1 | cut -c2-)
    contain "job-$$" bridge "npm install --silent --global --prefix /box/tools ${pin:-pnpm} &&
        $install --reporter=silent"
    ;;
run)
    # rsync's session makes the workspace first, which saves one.
    job=job-$$
    git ls-files -z --cached --others --exclude-standard |
        rsync -a --from0 --files-from=- -e "$ssh" \
            --rsync-path="cp -a --reflink=always $box/seed $box/$job && rsync" ./ "box:$box/$job/"
    printf %s "$2" | $ssh box "$0 box-run $job"
    ;;
box-run)
    script=$(cat)
    if "$dependencies"; then
        script="$install --offline >&2 && $script"
    fi
    trap '"$0" box-clean "$2" </dev/null >/dev/null 2>&1 &' EXIT
    docker network create "bench-$2" >/dev/null
    contain "$2" "bench-$2" "$script"
    ;;
box-clean)
    docker rm --force "bench-$2" >/dev/null || true
    docker network rm "bench-$2" >/dev/null 2>&1 || true
    rm -rf "${box:?}/$2"
    ;;
copy)
    rsync -az -e "$ssh" ./ "box:$box/copy-$$/"
    ;;
settle)
    for _ in $(seq 1200); do
        set -- "$box"/job-*
        [ -e "$1" ] || break
        sleep 0.1
    done
    ;;
stop)
    "$0" settle
    $ssh -O exit box
    ;;
esac
