# shellcheck shell=bash
# Checked streams from rd_traffic, and what is done to them. Arguments go to rd_traffic.

# Returns when every stream has begun. They go on until finish_traffic.
start_traffic() {
  local word pids
  mkfifo "$LOGS/to-traffic" "$LOGS/from-traffic"
  LD_PRELOAD=${PRELOAD:-} "$BUILD/tests/fabric/rd_traffic" --hold "$@" \
    <"$LOGS/to-traffic" >"$LOGS/from-traffic" 2>"$LOGS/traffic.log" &
  traffic=$!
  exec {to_traffic}>"$LOGS/to-traffic" {from_traffic}<"$LOGS/from-traffic"
  read -r -u "$from_traffic" word pids
  read -ra ranks <<<"$pids"
  read -r -u "$from_traffic" word
  expect_equal "rd_traffic's state" "$word" flowing
}

finish_traffic() {
  # A background job may hold the pipe open too.
  echo -n end >&"$to_traffic"
  exec {to_traffic}>&-
  read -r -u "$from_traffic" summary
  wait "$traffic"
  note "$summary"
}

# How many messages have been checked.
progress() {
  local count
  echo >&"$to_traffic"
  read -r -u "$from_traffic" _ _ count
  echo "$count"
}

has_passed() { (($(progress) > $1)); }
await_messages() { wait_until 100 has_passed $(($(progress) + $1)); }

clear_links() {
  local link
  for link in $LINKS; do tc qdisc del dev "$link" root 2>/dev/null || true; done
}

lossy_stream() {
  local link dropped
  trap clear_links EXIT
  for link in $LINKS; do tc qdisc replace dev "$link" root netem loss 10% delay 3ms reorder 25%; done
  start_traffic --longest 12000 --messages "$(full_or_short 1000 60)" "$@"
  finish_traffic
  dropped=$(dropped_packets)
  clear_links
  trap - EXIT
  note "$dropped packets were dropped"
  ((dropped >= 10)) || fail "too few packets were lost"
}

interrupted_stream() {
  local before after
  start_traffic --longest 12000 "$@"
  await_messages 100
  trap '"$SWITCH_LINK" up' EXIT
  "$SWITCH_LINK" down
  sleep 5
  before=$(progress)
  sleep 5
  after=$(progress)
  "$SWITCH_LINK" up
  trap - EXIT
  expect_equal "the number of messages that crossed a dead link" $((after - before)) 0
  finish_traffic
}

under_fire() { PRELOAD=$BUILD/tests/fabric/libconnection_killer.so KILL_EVERY_MS=500 "$@"; }
kills() { grep -c '^killed queue pair' "$LOGS/traffic.log"; }
has_been_killed() { (($(kills) >= $1)); }

killed_stream() {
  under_fire start_traffic --longest 12000 "$@"
  wait_until 100 has_been_killed "$(full_or_short 200 12)"
  finish_traffic
  note "$(kills) queue pairs were killed"
}

# On iWARP the kernel moves queue pairs, and a connection is a TCP socket.
reset_stream() {
  local sockets=0 wanted
  wanted=$(full_or_short 200 8)
  start_traffic --longest 12000 "$@"
  while ((sockets < wanted)); do
    await_messages 100
    sockets=$((sockets + $(ss --kill --tcp --numeric --no-header state established \
      "src $SIW0 and dport >= 20480 and dport <= 28671" | wc -l)))
  done
  finish_traffic
  note "$sockets connections were reset"
}

# The most RC queue pairs that the kernel holds for one process, and their total. The processes
# are stopped meanwhile, because the kernel's list is not a snapshot. Its "pid" is only the thread
# that made an object, so a process is known by its context.
count_connections() {
  kill -STOP "${ranks[@]}"
  { rdma resource show pd && rdma resource show qp type RC; } | awk '
    { delete field; for (i = 1; i < NF; i++) field[$i] = $(i + 1) }
    "ctxn" in field { context[field["dev"], field["pdn"]] = field["ctxn"] }
    "lqpn" in field {
      sub("/.*", "", field["link"])
      total++
      if (++held[field["link"], context[field["link"], field["pdn"]]] > most) most++
    }
    END { print most + 0, total + 0 }'
  kill -CONT "${ranks[@]}"
}

# all_to_all RANKS POOL_SIZE
all_to_all() {
  local most total peak=0 peak_total=0 samples=0
  VERBSHIM_POOL_SIZE=$2 "$BUILD/tests/fabric/rd_traffic" --ranks "$1" "${@:3}" &>"$LOGS/traffic.log" &
  traffic=$!
  wait_until 60 grep -q processes "$LOGS/traffic.log"
  read -ra ranks <<<"$(sed -n 's/^processes //p' "$LOGS/traffic.log")"
  while sleep $((samples == 0 ? 1 : 4)) && kill -0 "$traffic" 2>/dev/null; do
    read -r most total <<<"$(count_connections 2>/dev/null)"
    ((most <= $2)) || fail "one process holds $most RC queue pairs"
    ((total <= $1 * $2)) || fail "the kernel holds $total RC queue pairs"
    ((total == 0)) || samples=$((samples + 1))
    ((most <= peak)) || peak=$most
    ((total <= peak_total)) || peak_total=$total
  done
  wait "$traffic"
  note "$(tail -n 1 "$LOGS/traffic.log")"
  note "in $samples samples, at most $peak RC queue pairs in one process and $peak_total in all"
  ((samples > 0)) || fail "no sample saw a connection"
}
