#!/bin/sh
# Run a command where there is only loopback, since SGLang's torch listens on every address.
# UCX finds interfaces in /sys, which shows those of whoever mounted it.
# shellcheck disable=SC2016  # the inner shell expands these
exec unshare --map-root-user --net --mount sh -c \
  'mount -t sysfs sysfs /sys && PATH="$PATH:/usr/sbin" ip link set lo up && HF_HUB_OFFLINE=1 exec "$@"' - "$@"
