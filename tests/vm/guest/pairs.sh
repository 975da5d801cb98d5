# shellcheck shell=bash
# Servers and their clients, for use inside a check.

# The plugin's own listeners, in the default pool_ports, do not mean that a program is ready.
is_program_port() { (($1 < 20480 || $1 > 28671)); }

tcp_is_listening() {
  local address state
  while read -r _ address _ state _; do
    [[ $state == 0A ]] && is_program_port $((16#${address##*:})) && return 0
  done <<<"$(</proc/net/tcp)"$'\n'"$(</proc/net/tcp6)"
  return 1
}

rdma_cm_is_listening() {
  local line
  while read -r line; do
    [[ $line =~ state\ LISTEN.*src-addr\ [^\ ]*:([0-9]+) ]] &&
      is_program_port "${BASH_REMATCH[1]}" && return 0
  done <<<"$(rdma resource show cm_id)"
  return 1
}

server_is_listening() {
  kill -0 "$SERVER" 2>/dev/null || fail "the server ended before it listened"
  tcp_is_listening || rdma_cm_is_listening
}

# start_server COMMAND...: returns once it listens, by TCP or rdma_cm. Output goes to server.log.
start_server() {
  "$@" &>"$LOGS/server.log" &
  SERVER=$!
  wait_until 100 server_is_listening
}

# run_client COMMAND...: output goes to client.log. A client often waits for ever on a failed server.
run_client() {
  "$@" &>"$LOGS/client.log" &
  local client=$! first
  wait -n -p first "$client" ${SERVER:+"$SERVER"} 2>/dev/null || [[ ${first:-} != "${SERVER:-none}" ]] ||
    wait_server
  wait "$client" || fail "the client ended with status $?"
}

wait_server() { wait "$SERVER" || fail "the server ended with status $?"; }

# pair ADDRESS COMMAND...: COMMAND is the server, and COMMAND ADDRESS the client.
pair() {
  start_server "${@:2}"
  run_client "${@:2}" "$1"
  wait_server
}

# lossy_pair LOSS COMMAND...: like pair, from rxb to rxa, with LOSS (such as 5%) each way.
lossy_pair() {
  impair_link loss "$1"
  start_server "${@:2}" -d rxa
  run_client "${@:2}" -d rxb "$RXA"
  wait_server
}

expect_both() {
  expect_log server "$1"
  expect_log client "$1"
}
