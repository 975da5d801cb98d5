# Cross-compiles with Debian's toolchain for CROSS_TRIPLET, such as aarch64-linux-gnu, against the
# packages that are unpacked in CROSS_ROOT. Tests run under qemu-user, named by CROSS_QEMU.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CROSS_TRIPLET CROSS_ROOT CROSS_QEMU)
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR "${CROSS_TRIPLET}")
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_C_COMPILER ${CROSS_TRIPLET}-gcc)
set(CMAKE_CXX_COMPILER ${CROSS_TRIPLET}-g++)

set(libraries ${CROSS_ROOT}/usr/lib/${CROSS_TRIPLET}:${CROSS_ROOT}/lib/${CROSS_TRIPLET})
set(CMAKE_FIND_ROOT_PATH ${CROSS_ROOT})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
# Only its headers are used, which are the same for every architecture.
set(Boost_INCLUDE_DIR /usr/include CACHE PATH "")
# The old kind of run path wins over LD_LIBRARY_PATH, so the simulated librdmacm is found first.
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-Wl,--disable-new-dtags,-rpath-link,${libraries}")
endforeach()
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CROSS_ROOT})
set(ENV{PKG_CONFIG_LIBDIR} ${CROSS_ROOT}/usr/lib/${CROSS_TRIPLET}/pkgconfig)
set(ENV{PKG_CONFIG_ALLOW_SYSTEM_CFLAGS} 1)
set(ENV{PKG_CONFIG_ALLOW_SYSTEM_LIBS} 1)

set(CMAKE_CROSSCOMPILING_EMULATOR ${CROSS_QEMU} -L /usr/${CROSS_TRIPLET}
    -E LD_LIBRARY_PATH=${libraries})
