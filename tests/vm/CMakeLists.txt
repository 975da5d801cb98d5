add_library(no_srq MODULE no_srq.c)
target_link_libraries(no_srq PRIVATE ${CMAKE_DL_LIBS})
