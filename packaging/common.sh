# shellcheck shell=bash
# What the scripts that build from a copy of the sources share.

# shellcheck disable=SC2034  # For the scripts that load this.
SOURCE=$(realpath "${BASH_SOURCE[0]%/*}/..")
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT

# Copies that are built with the same flags are compiled only once.
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$WORK CCACHE_NOHASHDIR=1 \
  CCACHE_SLOPPINESS=locale
# debhelper changes HOME.
CCACHE_DIR=$(ccache --get-config cache_dir)
export CCACHE_DIR

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# step TITLE COMMAND...: shows the command's output only if it fails.
step() {
  local started=$SECONDS
  printf '%s... ' "$1"
  if ! "${@:2}" &>"$WORK/step.log"; then
    echo FAILED
    tail -n 60 "$WORK/step.log" | cut -c -240
    exit 1
  fi
  echo "$((SECONDS - started)) s"
}

# hardened_flags FOLDER VARIABLE...: the flags with which debian/rules would build in FOLDER.
hardened_flags() {
  local variable
  for variable in "${@:2}"; do
    DEB_BUILD_MAINT_OPTIONS=hardening=+all DEB_BUILD_PATH=$1 dpkg-buildflags --get "$variable"
  done | paste -sd ' '
}

# build_deb NAME and build_rpm NAME build $WORK/NAME.tar.gz, under $WORK/deb and $WORK/rpm.
build_deb() (
  mkdir "$WORK/deb" && tar -C "$WORK/deb" -xf "$WORK/$1.tar.gz" && cd "$WORK/deb/$1" &&
    dpkg-buildpackage --no-sign --jobs=auto
)

# This host has no RPM database to find build dependencies in, and no RPM hardening flags.
# With the .deb's flags and generator, the compiler cache already holds every object.
build_rpm() {
  local tree=$WORK/rpm/$1
  tar -C "$WORK" -xf "$WORK/$1.tar.gz" --strip-components 2 "$1/redhat/verbshim.spec" || return
  CMAKE_GENERATOR=Ninja rpmbuild -ba --nodeps "$WORK/verbshim.spec" \
    --define "_topdir $WORK/rpm" --define "_builddir $WORK/rpm" --define "_sourcedir $WORK" \
    --define "_dbpath $WORK/rpm/database" --define "_build_id_links none" \
    --define "packager $(sed -n 's/^Maintainer: //p' "$SOURCE/debian/control")" \
    --define "optflags $(hardened_flags "$tree" CXXFLAGS CPPFLAGS)" \
    --define "build_ldflags $(hardened_flags "$tree" LDFLAGS)"
}
