#!/bin/bash
# Image Builder's test phase, on a new instance of the image. A failure keeps the image from the fleet.
set -euxo pipefail

set -a
# shellcheck source=/dev/null
. /etc/testbed/image.env
set +a

systemctl start docker
[[ $(findmnt --noheadings --output FSTYPE /data) == xfs ]]
[[ $(docker info --format '{{.DockerRootDir}}') == /data/docker ]]
[[ ! -e /var/lib/testbed ]]
docker run --rm --user 1000:1000 --env HOME=/tmp "$TESTBED_IMAGE" \
  sh -c 'git --version && mise --version && node --version && pnpm --version && ls /opt/playwright/chromium-*'
testbed-agent check
