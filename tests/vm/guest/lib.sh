# shellcheck shell=bash
# What a guest suite can use. run-suite loads this before the suite.
#
# SOURCE and BUILD are the checkout and the build folder; files under OUT reach the host.

BUILD=$GUEST_BUILD
SOURCE=$(realpath "${BASH_SOURCE[0]%/*}/../../..")
export BUILD SOURCE

source "$SOURCE/tests/vm/guest/checks.sh"
source "$SOURCE/tests/vm/guest/pairs.sh"
source "$SOURCE/tests/vm/guest/devices.sh"

DRIVER_FOLDER=/etc/libibverbs.d
readonly DRIVER_FILE=$DRIVER_FOLDER/verbshim.driver

install_plugin() {
  cmake --install "$BUILD" >/run/install.log 2>&1 || fail "$(</run/install.log)"
  [[ -f $DRIVER_FILE ]] ||
    fail "$DRIVER_FILE was not installed; configure with -DCMAKE_INSTALL_PREFIX=/usr"
}

# with_drivers FOLDER PROGRAM...: for this program alone, FOLDER stands in for DRIVER_FOLDER.
with_drivers() {
  # shellcheck disable=SC2016  # The inner shell expands these.
  unshare --mount sh -c 'mount --bind "$1" "$0" && shift && exec "$@"' "$DRIVER_FOLDER" "$@"
}

# without_plugin PROGRAM...: libibverbs finds only the vendors' driver files.
without_plugin() { with_drivers /run/vendor-drivers "$@"; }

# as_user PROGRAM...: as nobody, with USER_MEMLOCK bytes of locked memory (Debian's 8 MiB).
as_user() {
  HOME=/tmp prlimit --memlock="${USER_MEMLOCK:-8388608}" \
    setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
}

# full_or_short LONG SHORT: prints the first when GUEST_FULL is set.
full_or_short() {
  if [[ -n ${GUEST_FULL:-} ]]; then echo "$1"; else echo "$2"; fi
}

# An ordinary user must be able to reach the programs under test, also in root's home.
open_path_to_everyone() {
  local folder=$1
  while [[ -n $folder ]]; do
    chmod a+x "$folder"
    folder=${folder%/*}
  done
}

run_suite() {
  set -uo pipefail
  open_path_to_everyone "$BUILD"
  cp -r "$DRIVER_FOLDER" /run/vendor-drivers
  rm -f "/run/vendor-drivers/${DRIVER_FILE##*/}"
  [[ -n ${GUEST_NO_INSTALL:-} ]] || install_plugin
  trap summarise_checks EXIT
  # shellcheck source=/dev/null
  source "$1"
}
