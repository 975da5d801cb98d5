# Stores to a doorbell page are decoded as x86-64, and a sanitizer handles faults itself.
if(VERBSHIM_SANITIZE OR CMAKE_CROSSCOMPILING OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

add_library(verbshim_models MODULE
  doorbells.cpp erdma.cpp fabric.cpp ionic.cpp irdma.cpp mana.cpp netlink.cpp qp_states.cpp
  rdma_cm.cpp system_calls.cpp transport.cpp uverbs.cpp uverbs_ioctl.cpp uverbs_write.cpp
  ../sim/event_pipe.cpp)
target_link_libraries(verbshim_models PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The adapters' files use the same names for different things.
set_source_files_properties(erdma.cpp ionic.cpp irdma.cpp mana.cpp rdma_cm.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(verbshim_models PRIVATE -O1)

add_executable(provider_tests provider_test.cpp)
target_link_libraries(provider_tests PRIVATE verbshim_srq_rig GTest::gtest_main)
target_compile_options(provider_tests PRIVATE -O0)

# Tests that ask for what an adapter lacks with or without the plugin.
set(need_soft_devices Kernel* Pinned* Untuned* RdReusedNumber.* RdUnderFire.*)
set(not_modelled RdAtomic* RdMixed.Multicast* Simulated*)
set(need_uc */UC SrqEntries.PostedLateMissAnUnreliableMessage
            EmulationDifference.DroppedSolicitedMessage*)
set(need_ud */UD SrqMembers.ReceiveInReadyToReceive SrqMembers.DatagramNames*
            SrqResize.DeepensMembersThatCannotRetry)
set(need_reset SrqMembers.ReceiveInReadyToReceive EmulationDifference.ResetDiscards*
               EmulationDifferenceInGrowth.PastTheOverflow* SrqLastWqe.ErrorFromAnEarlierLife*
               RdDatagram.TheErrorStateFlushes* RdDelivery.AQueuePairThatIsNotReadyYet*)
set(need_rnr SrqMembers.TalkToEachOther */TalkToEachOther* *PostedLateServe* *MissingFail*
             SrqResize.KeepsEntriesInOrder *WakesForAMessageThatWaited*
             SrqAsyncFd.WakesAReaderThatBlocked* SrqThreads.ShareOneQueueAndCq)
set(need_solicited_events *Solicited* EmulationDifference.ArmingBefore*
                          EmulationDifferenceInOrder.* EmulationThread.SleepsThroughIdleTime)
set(need_posts_after_a_failure SrqLastWqe.FailedMemberFlushesALaterSend)
set(need_a_small_cq SrqPolling.OverrunCqRaisesItsError)
# iWARP has no receiver-not-ready, is connected only by rdma_cm, and is told max_srq 0.
set(not_on_iwarp ${need_uc} ${need_ud} ${need_reset} ${need_rnr} Emulation*
                 *DeviceReportsLimitsThatHold *MemberShows*)

# irdma has no status for an RNR failure, raises LAST_WQE_REACHED's cause as an event of its own,
# and accepts any size for a CQ.
set(lacks_irdma-roce ${need_uc} ${need_reset} Iwarp* SrqEntries.MissingFailASenderWithFewRetries
                     EmulationDifferenceAlone.LastWqeWaits* GapCqResize.RefusesASize*)
# On iWARP it has no send with immediate data.
set(lacks_irdma-iwarp ${not_on_iwarp} SrqPolling.ExtendedCqMerges* *ReportsImmediateData*
                      GapCqResize.RefusesASize*)
set(lacks_erdma ${not_on_iwarp} ${need_posts_after_a_failure} ${need_a_small_cq})
set(lacks_mana ${need_uc} ${need_ud} ${need_solicited_events} ${need_posts_after_a_failure}
               ${need_a_small_cq} SrqPolling.CqHoldsAsMany* Iwarp* Rd*)
set(lacks_ionic ${need_uc} Iwarp*)

# model_test(ADAPTER PART LIBRARY_PATH COMMAND...)
function(model_test adapter part library_path)
  set(name model.${adapter}.${part})
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E env
    "LD_PRELOAD=$<TARGET_FILE:verbshim_models>:$<TARGET_FILE:verbshim>"
    LD_LIBRARY_PATH=${library_path} MODEL_ADAPTER=${adapter} VERBSHIM_CONFIG=/dev/null
    TEST_DEVICE=model0 TEST_PEER_DEVICE=model1 TEST_ADDRESS=192.0.2.1 ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS model TIMEOUT 300)
endfunction()

# model_tests(ADAPTER LIBRARY_PATH PART...), where PART_tests is a test program.
function(model_tests adapter library_path)
  # No model has memory windows.
  set(left_out ${need_soft_devices} ${not_modelled} XrcWindows.* ${lacks_${adapter}})
  list(JOIN left_out : left_out)
  foreach(part ${ARGN})
    model_test(${adapter} ${part} "${library_path}"
               $<TARGET_FILE:${part}_tests> --gtest_brief=1 --gtest_filter=-${left_out})
  endforeach()
  model_test(${adapter} status "${library_path}" ${CMAKE_CURRENT_SOURCE_DIR}/status_test.py
             $<TARGET_FILE:verbshim_command> ${PROJECT_SOURCE_DIR}/docs/adapters.md)
endfunction()

model_tests(irdma-roce "" srq gap provider fabric)
model_tests(irdma-iwarp "" srq gap provider)
if(VERBSHIM_OTHER_RDMA_CORES)
  list(GET VERBSHIM_OTHER_RDMA_CORES -1 newest)
  model_tests(erdma ${newest}/lib srq gap provider)
  model_tests(mana ${newest}/lib srq gap provider fabric)
  model_tests(ionic ${newest}/lib srq gap provider fabric)
endif()
