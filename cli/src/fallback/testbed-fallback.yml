# Runs a testbed preset when the fleet has no box for it. Written by `testbed init`, and started
# by the stack's fallback Lambda. It needs the repository variables TESTBED_REGION, TESTBED_ROLE and
# TESTBED_FUNCTION: see testbed's docs/fallback.md.
#
# Inputs reach the shell only as variables. The repository's code runs only in a container, which
# has neither the AWS role nor the right to ask for an OIDC token.
name: testbed-fallback
run-name: "testbed: ${{ inputs.preset }} (job ${{ inputs.job }})"

on:
  workflow_dispatch:
    inputs:
      job: { type: string, required: true, description: The job's id }
      preset: { type: string, required: true, description: The preset's name }
      commit: { type: string, required: true, description: The commit's hash }

permissions:
  contents: read
  id-token: write

defaults:
  run:
    shell: bash

jobs:
  run:
    runs-on: ubuntu-24.04
    env:
      JOB: ${{ inputs.job }}
      COMMIT: ${{ inputs.commit }}
      FUNCTION: ${{ vars.TESTBED_FUNCTION }}
    steps:
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.TESTBED_ROLE }}
          aws-region: ${{ vars.TESTBED_REGION }}

      - name: Take the assignment
        id: take
        run: |
          cd "$RUNNER_TEMP"
          cat >invoke <<'END'
          # Sends the call on stdin and prints the answer. `aws` exits 0 even if the function fails.
          set -eo pipefail
          jq '{version: 1, job: env.JOB, run: (env.GITHUB_RUN_ID | tonumber)} + .' >call.json
          error=$(aws lambda invoke --function-name "$FUNCTION" --payload fileb://call.json \
            --query FunctionError --output text answer.json)
          [ "$error" = None ] || { jq .errorMessage answer.json >&2; exit 1; }
          cat answer.json
          END
          jq -n '{take: {commit: env.COMMIT, attempt: (env.GITHUB_RUN_ATTEMPT | tonumber)}}' |
            bash invoke >assignment.json

      - uses: actions/checkout@v5
        with:
          ref: ${{ inputs.commit }}
          fetch-depth: 0
          lfs: true
          submodules: recursive
          persist-credentials: false

      - name: Run the preset
        run: |
          cd "$RUNNER_TEMP"
          name=testbed-$JOB
          assigned() { jq -r "$@" assignment.json; }
          # Until it is replaced, each outcome stands for whatever fails next.
          unless_done() { jq -n --arg m "$2" --arg o "$1" '{outcome: $o, problem: {message: $m}}' >outcome.json; }
          # Tokens and secrets stay off every command line and disk.
          bearer() { printf 'Authorization: Bearer %s' "$1"; }
          fetch() { curl --silent --show-error --fail --retry 3 --max-time 30 "$@"; }
          infisical() { fetch "$(assigned '.infisical.url | rtrimstr("/")')/api/$1" "${@:2}"; }
          clean_up() {
            [ -z "${token:-}" ] || printf %s "$token" | jq -R '{accessToken: .}' | infisical v1/auth/token/revoke --json @- >/dev/null ||
              echo "::warning::cannot revoke the Infisical token"
            token=
          }
          trap 'clean_up; docker rm -fv "$name" "$name-postgres" &>/dev/null; docker network rm "$name" &>/dev/null || true' EXIT

          unless_done setup_failed "the runner cannot read the job's secrets from Infisical"
          last=$(assigned '.steps | length - 1')
          secrets=()
          if [ "$(assigned 'any(.steps[].grants[]; true)')" = true ]; then
            token=$(fetch --header @<(bearer "$ACTIONS_ID_TOKEN_REQUEST_TOKEN") "$ACTIONS_ID_TOKEN_REQUEST_URL&audience=testbed" |
              jq --arg id "$(assigned .infisical.identity_id)" '{identityId: $id, jwt: .value}' |
              infisical v1/auth/oidc-auth/login --json @- | jq -er .accessToken)
          fi
          for step in $(seq 0 "$last"); do
            # A later grant wins; within one, its own secrets win, then the last import.
            secrets[step]=$(
              assigned ".steps[$step].grants[]"' | @uri "projectId=\(.project_id)&environment=\(.environment)&secretPath=\(.path)"' |
                while read -r place; do infisical "v4/secrets?$place" --header @<(bearer "$token") || exit; done |
                jq -sc '[.[] | .imports[]?.secrets[], .secrets[] | {key: .secretKey, value: .}] | from_entries
                  | with_entries(select(.key | test("^(LD_|TESTBED_|(BASH_ENV|CI|DOCKER_HOST|ENV|HOME|IFS|LOGNAME|NODE_OPTIONS|PATH|PWD|SHELL|TERM|TMPDIR|USER)$)") | not))
                  | map_values(if .secretValueHidden or (.secretKey | test("\\A[A-Za-z_][A-Za-z0-9_]*\\z") | not)
                      then error("\(.secretKey) is hidden, or cannot be a variable") else .secretValue end)'
            )
            printf %s "${secrets[step]}" | jq -r '.[] | splits("[\r\n]") | select(length > 3) | "::add-mask::" + gsub("%"; "%25")'
          done
          clean_up
          # From here on, nothing that the job prints is a command to the runner.
          echo "::stop-commands::$(head -c 16 /dev/urandom | od -An -tx1 | tr -d ' ')"

          unless_done setup_failed "the runner cannot start the job's containers"
          docker network create "$name" >/dev/null
          variables=(CI=1)
          postgres=$(assigned '.postgres_image // empty')
          if [ -n "$postgres" ]; then
            docker run --detach --name "$name-postgres" --network "$name" --network-alias postgres \
              --env POSTGRES_PASSWORD=postgres -- "$postgres" >/dev/null
            timeout 120 docker exec "$name-postgres" sh -c 'until pg_isready -q -h 127.0.0.1; do sleep 0.2; done'
            variables+=('DATABASE_URL=postgres://postgres:postgres@postgres:5432/postgres?sslmode=disable'
              PGPORT=5432 "PG"{HOST,USER,PASSWORD,DATABASE}"=postgres"
              ENCORE_SQLDB_HOST=postgres:5432 "ENCORE_SQLDB_"{USER,PASSWORD,DATABASE}"=postgres")
          fi
          docker run --detach --name "$name" --network "$name" --init --user 0:0 --shm-size 2g \
            --workdir /testbed/workspace --entrypoint sleep -- "$(assigned .image)" 1d >/dev/null
          # A copy, because the checkout's last step runs git here, and must not meet the job's config.
          tar -C "$GITHUB_WORKSPACE" --owner 0 --group 0 -c . | docker cp - "$name:/testbed/workspace"

          for step in $(seq 0 "$last"); do
            unless_done lost "the runner lost the job's container"
            limit=$(assigned ".steps[$step].seconds") began=$SECONDS code=0
            script=$(
              printf %s "${secrets[step]}" | jq -r 'to_entries[] | "export \(.key)=\(.value | @sh)"'
              printf 'export %q\n' "${variables[@]}"
              assigned ".steps[$step].script"' | @sh "exec sh -c \(.) </dev/null"'
            )
            printf '%s\n' "$script" | timeout "$limit" docker exec --interactive "$name" sh || code=$?
            docker exec "$name" true
            if [ "$step" != "$last" ] && [ "$code" != 0 ]; then
              unless_done setup_failed "$(assigned ".steps[$step].name") failed with exit $code"
              exit 1
            fi
          done
          if [ "$code" = 124 ] && ((SECONDS - began >= limit)); then
            jq -n --arg limit "${limit}s" '{outcome: "timed_out", limit: $limit}' >outcome.json
          else
            jq -n --argjson code "$code" '{outcome: "exited", code: $code}' >outcome.json
          fi
          exit "$code"

      # The first credentials last an hour, and the job may have taken longer.
      - if: always() && steps.take.outcome == 'success'
        uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.TESTBED_ROLE }}
          aws-region: ${{ vars.TESTBED_REGION }}
          unset-current-credentials: true

      - name: Report the outcome
        if: always() && steps.take.outcome == 'success'
        env:
          STATUS: ${{ job.status }}
        run: |
          cd "$RUNNER_TEMP"
          [ -s outcome.json ] || jq -n '{outcome: "lost", problem: {message: "the runner cannot check out the commit"}}' >outcome.json
          jq '{report: (if env.STATUS == "cancelled" then {outcome: "cancelled"} else . end)}' outcome.json | bash invoke
