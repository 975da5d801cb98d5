# shellcheck shell=bash
# The command, the manual's examples and the packages, on real devices.

readonly SETTINGS_FILE=/etc/verbshim.conf CLONE_PREFIX="/opt/my verbshim"

# report NAME COMMAND...: keeps the output in NAME.log and the exit status in STATUS.
report() {
  STATUS=0
  "${@:2}" &>"$LOGS/$1.log" || STATUS=$?
}

# expect_states "SRQ XRC RD" COMMAND...: COMMAND is a `verbshim status` of one device.
expect_states() {
  report status "${@:2}"
  expect_equal "the states" "$(awk '/^  (srq|xrc|rd) +[a-z]/ {printf "%s ", $2}' "$LOGS/status.log")" "$1 "
}

# srq_pingpong [PREFIX...]
srq_pingpong() {
  pair "$RXE0" no_srq "$@" ibv_srq_pingpong -d rxe0 -g 1 -n 100 -r 64
  expect_both "100 iters"
}

lacks_srq() {
  report refused no_srq ibv_srq_pingpong -d rxe0 -g 1
  expect_log refused "Couldn't create SRQ"
}

status_is_true() {
  expect_states "native emulated off" verbshim status -d rxe0
  expect_equal "the exit status" "$STATUS" 0
  expect_states "emulated emulated off" no_srq as_user verbshim status -d rxe0
  VERBSHIM_SRQ=off VERBSHIM_XRC=off VERBSHIM_RD=prefer \
    expect_states "off off emulated" no_srq verbshim status -d rxe0
  expect_log status 'srq = off \(VERBSHIM_SRQ\)'
  printf '[program app device siw*]\nsrq = always\n' >"$LOGS/conf"
  VERBSHIM_CONFIG=$LOGS/conf expect_states "emulated off off" verbshim status -d siw0 --program app
  expect_log status "srq = always +$LOGS/conf:2"
}

status_says_why_the_plugin_does_not_load() {
  expect_states "off off off" no_srq without_plugin verbshim status -d rxe0
  expect_equal "the exit status" "$STATUS" 1
  expect_log status "no file in /etc/libibverbs.d has the line"
  expect_states "emulated emulated off" no_srq without_plugin verbshim run -- verbshim status -d rxe0
  local plugin
  plugin=$(awk '$1 == "plugin" {print $3}' "$LOGS/status.log")
  # shellcheck disable=SC2016  # The inner shell expands it.
  expect_states "native off off" unshare --mount \
    sh -c 'mount --bind /dev/null "$0" && exec verbshim status -d rxe0' "$plugin"
  expect_log status "libibverbs cannot load the plugin: $plugin"
}

check_passes() {
  report passing no_srq as_user verbshim check -d "$1"
  expect_equal "the exit status" "$STATUS" 0
  expect_equal "tests passed" "$(grep -cE '^  [a-z_]+ +passed' "$LOGS/passing.log")" 9
}

check_can_fail() {
  VERBSHIM_POOL_ALLOW=none VERBSHIM_RD_TIMEOUT=1s report failing verbshim check -d rxe0
  expect_equal "the exit status" "$STATUS" 1
  expect_log failing '^  srq +passed'
  expect_log failing '^  rd +FAILED +a send failed'
  expect_log failing '\| verbshim: debug'
}

# counter NAME: from the last report in stats.log.
counter() { tail -n 1 "$LOGS/stats.log" | grep -oP "\"$1\":\K\d+"; }

has_received() {
  report stats as_user verbshim stats "$1" --json
  (($(counter messages_received) == $2))
}

# The server waits for a hundred messages and gets fifty, so its counters stand still.
stats_are_true() {
  local pingpong=(no_srq as_user ibv_srq_pingpong -d rxe0 -g 1 -q 1 -r 16 -s 1000 -e) pid
  start_server "${pingpong[@]}" -n 100
  pid=$(pgrep -x ibv_srq_pingpon)
  "${pingpong[@]}" -n 50 "$RXE0" &>"$LOGS/client.log" &
  wait_until 60 has_received "$pid" 50
  expect_equal "bytes copied" "$(counter bytes_copied)" 50000
  (($(counter pinned_bytes) >= 1000)) || fail "too little pinned memory is shown"
  report all verbshim stats
  expect_log all "^$pid +ibv_srq_pingpong +rxe0 +50 "
  local stranger=(setpriv --reuid=daemon --regid=daemon --clear-groups verbshim stats)
  report denied "${stranger[@]}" "$pid"
  expect_equal "the exit status for another user" "$STATUS" 1
  report others "${stranger[@]}"
  refute_log others ibv_srq_pingpong
  verbshim stats --watch "$pid" >"$LOGS/watch.log" &
  local watcher=$!
  wait_until 60 test -s "$LOGS/watch.log"
  kill "$pid"
  wait "$watcher"
}

setuid_programs_ignore_the_environment() {
  install -m 755 "$(command -v ibv_devinfo)" /run/devinfo
  printf '[program devinfo]\nlog = debug\n[program forged]\nlog = error\n' >"$SETTINGS_FILE"
  export VERBSHIM_RD=perhaps
  report plain as_user /run/devinfo -d rxe0
  expect_log plain "rd cannot be 'perhaps'"
  chmod u+s /run/devinfo
  VERBSHIM_CONFIG=/dev/null report setuid as_user bash -c 'exec -a forged /run/devinfo -d rxe0'
  cp "$SOURCE/etc/verbshim.conf" "$SETTINGS_FILE"
  refute_log setuid perhaps
  expect_log setuid "verbshim: debug: rxe0"
}

examples_run_as_written() {
  sed -n '/^\.EX/,/^\.EE/ {/^\./d; s/\\-/-/g; p}' "$SOURCE/man/$1" >"$LOGS/examples.sh"
  [[ -s $LOGS/examples.sh ]] || fail "$1 has no examples"
  cd "$LOGS" || return
  as_user bash -ex examples.sh
}

uninstall() {
  xargs -d '\n' rm -f "$SETTINGS_FILE" <"$BUILD/install_manifest.txt"
  [[ ! -e $DRIVER_FILE ]]
}

a_clone_runs_from_another_prefix() {
  tar -C / -xf "$BUILD/clone.tar"
  lacks_srq
  srq_pingpong as_user "$CLONE_PREFIX/bin/verbshim" run --
}

# dpkg would take minutes to read the host's whole database, so it gets the dependencies' part.
make_small_dpkg_database() {
  local needed package
  mapfile -t needed < <(dpkg-deb --field "$1" Depends | tr , '\n' | awk '{print $1}')
  mkdir -p /run/dpkg/{info,updates}
  dpkg-query --status "${needed[@]}" >/run/dpkg/status
  cp /var/lib/dpkg/info/format /run/dpkg/info
  for package in "${needed[@]}"; do cp /var/lib/dpkg/info/"$package":*.list /run/dpkg/info; done
  export DPKG_ADMINDIR=/run/dpkg
}

the_package_switches_the_plugin_on_and_off() {
  local package=("$BUILD"/packages/verbshim_*.deb)
  make_small_dpkg_database "${package[0]}"
  dpkg --install "${package[0]}"
  srq_pingpong
  srq_pingpong as_user
  echo 'pool_size = 7' >>"$SETTINGS_FILE"
  dpkg --install "${package[0]}"
  report upgraded verbshim status -d rxe0
  expect_log upgraded "pool_size = 7 +$SETTINGS_FILE"
  dpkg --remove verbshim
  expect_equal "what ibv_devinfo warns of" "$(ibv_devinfo 2>&1 >/dev/null)" ""
  lacks_srq
}

a_machine_with_no_device_gets_advice() {
  local device
  for device in /sys/class/infiniband/*; do rdma link delete "${device##*/}"; done
  for command in status check; do
    report none "$BUILD/tools/verbshim" "$command"
    expect_equal "the exit status" "$STATUS" 3
    expect_log none "This machine has no RDMA device"
  done
}

iwarp_device
check status status_is_true
check status-without-plugin status_says_why_the_plugin_does_not_load
check check-roce check_passes rxe0
check check-iwarp check_passes siw0
check check-can-fail check_can_fail
check stats stats_are_true
check setuid setuid_programs_ignore_the_environment
for page in verbshim.1 verbshim.conf.5 verbshim.7; do
  check "examples-$page" examples_run_as_written "$page"
done
source "$SOURCE/tests/operations/guest.sh"
# shellcheck source=tests/admin/hosts.sh
source "$SOURCE/tests/admin/hosts.sh"
uninstall || fail "the driver file is still there"
check clone a_clone_runs_from_another_prefix
check package the_package_switches_the_plugin_on_and_off
check no-device a_machine_with_no_device_gets_advice
