# These steer the simulated device, so they join the tests that have its fixture.
target_sources(unit_tests PRIVATE claims_test.cpp)
unit_test(claims Claims.*)
