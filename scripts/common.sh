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

has_micromamba() { command -v micromamba >/dev/null; }

# conda_prefix PACKAGE VERSION: installs it from conda-forge, once, and prints where.
conda_prefix() {
  local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/verbshim/$1-$2
  compgen -G "$prefix/conda-meta/$1-*.json" >/dev/null ||
    micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$1=$2" >&2 ||
    return
  echo "$prefix"
}
