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

set(VERBSHIM_OTHER_MPI "" CACHE STRING
    "With other releases of rdma-core, a conda environment that holds Open MPI")
if(VERBSHIM_OTHER_MPI)
  add_executable(mpi_alltoall_conda mpi_alltoall.c)
  target_include_directories(mpi_alltoall_conda SYSTEM PRIVATE ${VERBSHIM_OTHER_MPI}/include)
  target_link_libraries(mpi_alltoall_conda PRIVATE ${VERBSHIM_OTHER_MPI}/lib/libmpi.so)
endif()

if(VERBSHIM_OTHER_RDMA_CORES)
  verbshim_guest_test(releases suites/releases.sh)
  list(JOIN VERBSHIM_OTHER_RDMA_CORES : prefixes)
  set_property(TEST guest.releases APPEND PROPERTY ENVIRONMENT
    GUEST_RDMA_CORES=${prefixes} GUEST_LIBFABRIC=${VERBSHIM_OTHER_LIBFABRIC}
    GUEST_CONDA_MPI=${VERBSHIM_OTHER_MPI})
endif()
