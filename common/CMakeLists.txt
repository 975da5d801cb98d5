add_library(verbshim_common STATIC lock.cpp log.cpp log_output.cpp published_counters.cpp
            thread_placement.cpp)
target_link_libraries(verbshim_common PUBLIC Boost::headers Threads::Threads)

add_subdirectory(settings)
