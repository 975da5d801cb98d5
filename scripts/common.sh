# shellcheck shell=bash
# Shared by the scripts beside it, which run from the top of the checkout.
set -euo pipefail
cd -P "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/.."

step() { printf '\n==> [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# Prints the calling script's opening comment.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "scripts/${0##*/}"; }

# configure FOLDER CMAKE_ARGUMENTS...
configure() {
  cmake -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_INSTALL_PREFIX=/usr "${@:2}"
}

# start_idle_job COMMAND...: runs it in the background, on CPU time that nothing else wants.
# One at a time.
start_idle_job() {
  idle_log=$(mktemp)
  set -m # A process group of its own, so that all of it can be ended.
  (chrt --idle --pid 0 $BASHPID && "$@") </dev/null &>"$idle_log" &
  idle_job=$!
  set +m
  trap 'kill -- "-$idle_job" 2>/dev/null || true; rm "$idle_log"' EXIT
}

# Waits for that job, and gives its output and its status.
finish_idle_job() {
  local status=0
  wait "$idle_job" || status=$?
  trap - EXIT
  cat "$idle_log"
  rm "$idle_log"
  return "$status"
}

has_micromamba() { command -v micromamba >/dev/null; }

# conda_prefix PACKAGE VERSION: installs it from conda-forge, once, and prints where.
conda_prefix() {
  local cache=${XDG_CACHE_HOME:-$HOME/.cache}/verbshim
  local prefix=$cache/$1-$2
  mkdir -p "$cache"
  compgen -G "$prefix/conda-meta/$1-*.json" >/dev/null ||
    flock "$cache" micromamba create --quiet --yes --prefix "$prefix" --override-channels \
      -c conda-forge "$1=$2" >&2 || return
  echo "$prefix"
}
