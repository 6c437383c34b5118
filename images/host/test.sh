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

# When memory runs out, the kernel must take a container and not what runs it.
for service in containerd docker; do
  score=$(<"/proc/$(systemctl show --property MainPID --value "$service")/oom_score_adj")
  ((score <= -900))
done
[[ $(docker run --rm "$TESTBED_IMAGE" cat /proc/self/oom_score_adj) == 0 ]]

testbed-agent check
