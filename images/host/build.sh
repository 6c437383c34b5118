#!/bin/bash
# Image Builder's build phase: makes a box out of Ubuntu 24.04.
#
# Runs as root in the unpacked inputs: host/, job/, testbed-agent and perhaps warm/pnpm-lock.yaml.
set -euxo pipefail
: "${POSTGRES_IMAGE:?}" "${ENCORE_VERSION:?}"
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
job_image=testbed/job

apt_get() {
  apt-get --yes -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold "$@"
}

# A box is replaced, never updated: an update could restart Docker under a job.
freeze_packages() {
  # Its status is not zero after a mere warning.
  cloud-init status --wait || true
  # The services too: one that has begun holds a lock for which `apt-get update` does not wait.
  systemctl mask --now apt-daily{,-upgrade}.{timer,service} unattended-upgrades.service
  snap refresh --hold
  apt_get update
  # A new kernel is a new package.
  apt_get upgrade --with-new-pkgs
  # It would write a crashed job's memory to the disk.
  apt_get purge 'apport*'
}

# NVMe names vary from boot to boot, so the disk is found by being blank, and mounted by label.
make_data_disk() {
  apt_get install xfsprogs
  local disk blank=()
  for disk in $(lsblk --nodeps --noheadings --paths --output NAME,MODEL | awk '/Elastic Block Store/ { print $1 }'); do
    blkid --probe "$disk" || blank+=("$disk")
  done
  [[ ${#blank[@]} == 1 ]]
  mkfs.xfs -m reflink=1 -L testbed-data "${blank[0]}"
  mkdir /data
  echo 'LABEL=testbed-data /data xfs noatime,x-systemd.growfs 0 0' >>/etc/fstab
  udevadm settle
  mount /data
}

# The settings come first, so that Docker never starts on the root disk.
install_docker() {
  cp --recursive --no-preserve=mode,ownership host/files/. /
  systemctl daemon-reload
  apt_get install --no-install-recommends docker.io docker-buildx iptables
  systemctl enable --now docker
}

load_images() {
  docker build --build-arg "ENCORE_VERSION=$ENCORE_VERSION" --tag "$job_image" job
  docker pull "$POSTGRES_IMAGE"
  docker builder prune --all --force
}

install_agent() {
  apt_get install git
  install testbed-agent /usr/local/bin/
  mkdir /etc/testbed
  cat >/etc/testbed/image.env <<END
TESTBED_IMAGE=$job_image
TESTBED_POSTGRES_IMAGE=$POSTGRES_IMAGE
TESTBED_IMAGE_BUILT_AT=$(date --utc +%FT%TZ)
END
}

freeze_packages
make_data_disk
install_docker
load_images
install_agent
if [[ -d warm ]]; then
  bash host/warm-store.sh "$job_image" "$PWD/warm" /data/pnpm-store/warm
fi
apt_get clean
