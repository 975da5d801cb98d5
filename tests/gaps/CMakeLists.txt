# These steer the simulated device, so they join the tests that have its fixture.
target_sources(unit_tests PRIVATE claims_test.cpp quirks_test.cpp)
unit_test(claims Claims.*)
unit_test(quirks Quirks.*)

add_executable(gap_tests cq_test.cpp gap_rig.cpp qp_test.cpp)
target_link_libraries(gap_tests PRIVATE verbshim_srq_rig GTest::gtest_main)
target_compile_options(gap_tests PRIVATE -O0)

foreach(personality plain irdma mana ionic)
  verbshim_sim_test(gaps.${personality} COMMAND gap_tests --gtest_brief=1
                    ENVIRONMENT SIM_PERSONALITY=${personality})
endforeach()

if(NOT CMAKE_CROSSCOMPILING)
  add_library(without_verbs MODULE without_verbs.c)
  target_link_libraries(without_verbs PRIVATE ${CMAKE_DL_LIBS})
  verbshim_guest_test(gaps suite.sh)
endif()
