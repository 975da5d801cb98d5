add_subdirectory(settings)
