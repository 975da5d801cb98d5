set(VERBSHIM_KNOWN_ABIS "34;57;59;64;65" CACHE STRING
    "Private ABI numbers of libibverbs that the plugin accepts")

# Read from the library's symbol versions, so that cross builds need not run it.
if(NOT VERBSHIM_PRIVATE_ABI)
  list(GET ibverbs_LINK_LIBRARIES 0 library)
  file(STRINGS ${library} abi REGEX "^IBVERBS_PRIVATE_[0-9]+$" LIMIT_COUNT 1)
  string(REPLACE IBVERBS_PRIVATE_ "" abi "${abi}")
  set(VERBSHIM_PRIVATE_ABI ${abi} CACHE STRING "Private ABI number of this machine's libibverbs")
endif()
if(NOT VERBSHIM_PRIVATE_ABI IN_LIST VERBSHIM_KNOWN_ABIS)
  message(FATAL_ERROR "libibverbs has private ABI number '${VERBSHIM_PRIVATE_ABI}'; "
                      "verbshim knows ${VERBSHIM_KNOWN_ABIS} (rdma-core 34 to 65)")
endif()

add_library(verbshim_loader STATIC imports.cpp op_layout.cpp)
target_link_libraries(verbshim_loader PUBLIC PkgConfig::ibverbs ${CMAKE_DL_LIBS})

add_library(verbshim MODULE plugin.cpp)
set_target_properties(verbshim PROPERTIES
  OUTPUT_NAME verbshim-rdmav${VERBSHIM_PRIVATE_ABI}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
list(JOIN VERBSHIM_KNOWN_ABIS "," abis)
target_compile_definitions(verbshim PRIVATE "VERBSHIM_KNOWN_ABIS=${abis}")
target_link_libraries(verbshim PRIVATE verbshim_loader verbshim_hooks)
# Vendors' libraries point into the plugin, so it must never be unloaded.
target_link_options(verbshim PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete LINKER:-z,now)

# libibverbs asks for the plugin by its own private ABI number. With a name for each, the plugin
# serves other releases of rdma-core, and outlives an upgrade.
set(abi_links "")
foreach(abi IN LISTS VERBSHIM_KNOWN_ABIS)
  if(NOT abi EQUAL VERBSHIM_PRIVATE_ABI)
    set(link ${CMAKE_CURRENT_BINARY_DIR}/libverbshim-rdmav${abi}.so)
    file(CREATE_LINK libverbshim-rdmav${VERBSHIM_PRIVATE_ABI}.so ${link} SYMBOLIC)
    list(APPEND abi_links ${link})
  endif()
endforeach()
set(VERBSHIM_ABI_LINKS ${abi_links} PARENT_SCOPE)

add_library(verbshim_preload MODULE preload.c)
set_target_properties(verbshim_preload PROPERTIES OUTPUT_NAME verbshim-preload)
target_compile_definitions(verbshim_preload PRIVATE
                           VERBSHIM_PLUGIN_FILE="libverbshim-rdmav${VERBSHIM_PRIVATE_ABI}.so")
target_link_libraries(verbshim_preload PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(verbshim verbshim_preload)
