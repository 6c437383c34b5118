#!/bin/bash
# Starts Postgres as the official image does, including the trap in it: a first server that
# answers on the Unix socket alone and is stopped again.
set -euo pipefail

[[ $1 == -* ]] && set -- postgres "$@"
[[ $1 == postgres ]] || exec "$@"

if [[ $EUID == 0 ]]; then
  install -d -o postgres -g postgres -m 700 "$PGDATA"
  exec setpriv --reuid postgres --regid postgres --init-groups "$0" "$@"
fi

if [[ ! -s $PGDATA/PG_VERSION ]]; then
  user=${POSTGRES_USER:-postgres}
  database=${POSTGRES_DB:-$user}
  method=${POSTGRES_HOST_AUTH_METHOD:-scram-sha-256}
  if [[ -z ${POSTGRES_PASSWORD:-} && $method != trust ]]; then
    echo "Error: set POSTGRES_PASSWORD, or POSTGRES_HOST_AUTH_METHOD=trust" >&2
    exit 1
  fi
  read -ra initdb_args <<<"${POSTGRES_INITDB_ARGS:-}"
  initdb --username "$user" --pwfile <(echo "${POSTGRES_PASSWORD:-unused}") "${initdb_args[@]}"
  echo "host all all all $method" >>"$PGDATA/pg_hba.conf"
  echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"

  pg_ctl --wait --options "-c listen_addresses=''" start
  [[ $database == postgres ]] || createdb --username "$user" -- "$database"
  pg_ctl --wait --mode fast stop
fi
exec "$@"
