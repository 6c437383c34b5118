#!/bin/sh
# Runs one lifecycle script as a package manager would, without the time that it takes to start one.
root=$1 manager=$2 script=$6
npm_execpath=$(command -v "$manager") NODE=$(command -v node)
export npm_lifecycle_event="$3" npm_package_name="$4" npm_package_version="$5" npm_lifecycle_script="$script"
export npm_execpath NODE npm_node_execpath="$NODE" npm_package_json="$PWD/package.json" npm_command=install
export npm_config_user_agent="$manager/? node/? linux" INIT_CWD="$root"
export PATH="$PWD/node_modules/.bin:$root/node_modules/.bin:$PATH"

case $script in
*node-gyp*) exec npm exec --offline --call "$script" ;; # npm brings node-gyp.
*) exec sh -c "$script" ;;
esac
