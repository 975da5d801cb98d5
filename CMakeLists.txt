cmake_minimum_required(VERSION 3.20)
project(verbshim VERSION 0.2.0 LANGUAGES C CXX
        DESCRIPTION "SRQ, XRC and reliable datagrams for RDMA adapters that lack them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Kind of build" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

option(VERBSHIM_WERROR "Treat compiler warnings as errors" OFF)
set(VERBSHIM_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

add_compile_options(-Wall -Wextra -Wshadow -Wformat=2 $<$<BOOL:${VERBSHIM_WERROR}>:-Werror>)
if(VERBSHIM_SANITIZE)
  add_compile_options(-fsanitize=${VERBSHIM_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${VERBSHIM_SANITIZE})
endif()
add_compile_definitions($<IF:$<CONFIG:Debug>,VERBSHIM_CHECK_INVARIANTS,BOOST_DISABLE_ASSERTS>)
include_directories(${PROJECT_SOURCE_DIR})

include(GNUInstallDirs)
include(CTest)
find_package(Threads REQUIRED)
find_package(Boost 1.66 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(ibverbs REQUIRED IMPORTED_TARGET libibverbs)
pkg_check_modules(rdmacm REQUIRED IMPORTED_TARGET librdmacm)
# libibverbs has loaded this into the process already.
pkg_check_modules(netlink REQUIRED IMPORTED_TARGET libnl-route-3.0)

add_subdirectory(common)
add_subdirectory(emul)
add_subdirectory(hooks)
add_subdirectory(provider)
add_subdirectory(tools)
include(cmake/install.cmake)

if(BUILD_TESTING)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
