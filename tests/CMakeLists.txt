find_package(GTest REQUIRED)

add_subdirectory(support)
add_subdirectory(sim)
add_subdirectory(verbs)
add_subdirectory(unit)
add_subdirectory(admin)
add_subdirectory(bench)
add_subdirectory(vm)
