# shellcheck shell=bash
# The programs of rdma-core and perftest, as Debian ships them.

source "$SOURCE/tests/vm/suites/common.sh"
source "$SOURCE/tests/vm/suites/srq_pingpong.sh"
srq_pingpong_checks srq
source "$SOURCE/tests/vm/suites/srq_perftest.sh"
source "$SOURCE/tests/vm/suites/unchanged.sh"
source "$SOURCE/tests/vm/suites/xrc.sh"
source "$SOURCE/tests/vm/suites/wire_versions.sh"
source "$SOURCE/tests/vm/suites/rd.sh"
