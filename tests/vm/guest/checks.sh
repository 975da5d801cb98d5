# shellcheck shell=bash
# Named checks with progress output and a time limit.

checks_passed=0
checks_failed=()

fail() {
  echo "$*" >&2
  exit 1
}

# note TEXT...: shown under the check's name even when it passes.
note() { echo "     $*" >>"$LOGS/notes"; }

is_chosen() {
  local patterns pattern
  read -ra patterns <<<"${GUEST_CHECKS:-*}"
  for pattern in "${patterns[@]}"; do
    # shellcheck disable=SC2053  # It is a pattern.
    [[ $1 != $pattern ]] || return 0
  done
  return 1
}

show_logs() {
  local log
  for log in "$LOGS"/*.log; do
    [[ -s $log ]] || continue
    echo "     --- ${log##*/}"
    tail -n "${GUEST_LOG_LINES:-40}" "$log" | awk '{print "     " $0}'
  done
}

# check NAME COMMAND...: runs a program or function under `set -e`, for at most TIME_LIMIT seconds.
# It gets an empty folder, LOGS, whose *.log files are shown if it fails. Whatever it leaves
# running is killed, and packet loss that it turned on is turned off.
check() {
  local name=$1 limit=${TIME_LIMIT:-120} started=$SECONDS group timer first status
  shift
  is_chosen "$name" || return 0
  export LOGS=/run/checks/$name
  mkdir -p "${LOGS%/*}"
  mkdir -m 777 "$LOGS" || fail "two checks are named $name"

  set -m
  (
    set +m -eE
    trap 'echo "status $? from: $BASH_COMMAND" >&2' ERR
    "$@"
  ) &>"$LOGS/check.log" &
  group=$!
  set +m
  sleep "$limit" &
  timer=$!
  wait -n -p first "$group" "$timer"
  status=$?
  if [[ ${first:-} == "$timer" ]]; then
    echo "no result after $limit s" >>"$LOGS/check.log"
    status=1
  fi
  {
    kill -KILL -- "-$group" "$timer"
    wait "$group" "$timer"
  } 2>/dev/null
  wait_until 30 group_is_gone "$group"
  [[ ! -e /run/impaired ]] || restore_link

  if ((status == 0)); then
    checks_passed=$((checks_passed + 1))
    echo "ok   $name ($((SECONDS - started)) s)"
  else
    checks_failed+=("$name")
    echo "FAIL $name ($((SECONDS - started)) s)"
  fi
  [[ ! -e $LOGS/notes ]] || cat "$LOGS/notes"
  ((status == 0)) || show_logs
}

group_is_gone() { ! kill -0 -- "-$1" 2>/dev/null; }

summarise_checks() {
  local status=$?
  echo "$checks_passed passed, ${#checks_failed[@]} failed${checks_failed[*]:+: ${checks_failed[*]}}"
  ((status == 0)) || fail "the suite itself ended with status $status"
  ((checks_passed + ${#checks_failed[@]} > 0)) || fail "no check matches '${GUEST_CHECKS:-}'"
  exit $((${#checks_failed[@]} > 0))
}

# wait_until SECONDS COMMAND...
wait_until() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || fail "still false after waiting: $*"
    sleep 0.1
  done
}

# must_fail COMMAND...: `! COMMAND` does not stop a check, since `set -e` ignores it.
must_fail() {
  if ("$@"); then fail "this should have failed: $*"; fi
}

# expect_equal WHAT ACTUAL EXPECTED
expect_equal() { [[ $2 == "$3" ]] || fail "$1 is '$2', not '$3'"; }

# expect_log NAME REGEX and refute_log NAME REGEX look in $LOGS/NAME.log.
expect_log() { grep -Eq -- "$2" "$LOGS/$1.log" || fail "$1.log has no line like: $2"; }
refute_log() {
  [[ -f $LOGS/$1.log ]] || fail "there is no $1.log"
  if grep -E -- "$2" "$LOGS/$1.log"; then fail "$1.log should have no line like: $2"; fi
}
