if(CMAKE_CROSSCOMPILING)
  return()
endif()

foreach(preload no_srq orderly_connect)
  add_library(${preload} MODULE ${preload}.c)
  target_link_libraries(${preload} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

# Without Open MPI the rest still builds, and the checks that need this program fail.
pkg_check_modules(mpi IMPORTED_TARGET ompi-c)
if(mpi_FOUND)
  add_executable(mpi_alltoall mpi_alltoall.c)
  target_link_libraries(mpi_alltoall PRIVATE PkgConfig::mpi)
endif()

verbshim_guest_test(programs suites/programs.sh)
verbshim_guest_test(middleware suites/middleware.sh TIMEOUT 2400)

if(VERBSHIM_OTHER_RDMA_CORES)
  verbshim_guest_test(releases suites/releases.sh)
  list(JOIN VERBSHIM_OTHER_RDMA_CORES : prefixes)
  set_property(TEST guest.releases APPEND PROPERTY ENVIRONMENT
    GUEST_RDMA_CORES=${prefixes} GUEST_LIBFABRIC=${VERBSHIM_OTHER_LIBFABRIC})
endif()
