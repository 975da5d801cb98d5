set(provider_folder ${CMAKE_INSTALL_LIBDIR}/libibverbs)
install(TARGETS verbshim verbshim_preload LIBRARY DESTINATION ${provider_folder})
install(FILES ${VERBSHIM_ABI_LINKS} DESTINATION ${provider_folder})
install(TARGETS verbshim_command)

install(FILES man/verbshim.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES man/verbshim.conf.5 DESTINATION ${CMAKE_INSTALL_MANDIR}/man5)
install(FILES man/verbshim.7 DESTINATION ${CMAKE_INSTALL_MANDIR}/man7)
install(FILES tools/completion.bash RENAME verbshim
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)

# The folder is chosen when installing: with `cmake --install --prefix`, a build that was configured
# for /usr must keep out of /etc. The driver file comes last, once there is a plugin for it to name.
string(CONFIGURE [[
  set(etc "@CMAKE_INSTALL_SYSCONFDIR@")
  if(NOT IS_ABSOLUTE "${etc}")
    string(REGEX REPLACE "^/usr/?$" "" root "${CMAKE_INSTALL_PREFIX}")
    set(etc "${root}/${etc}")
    cmake_path(ABSOLUTE_PATH etc)
  endif()
  if(EXISTS "$ENV{DESTDIR}${etc}/verbshim.conf")
    message(STATUS "Keeping: $ENV{DESTDIR}${etc}/verbshim.conf")
  else()
    file(INSTALL "@PROJECT_SOURCE_DIR@/etc/verbshim.conf" DESTINATION "${etc}")
  endif()
  file(INSTALL "@PROJECT_SOURCE_DIR@/etc/verbshim.driver" DESTINATION "${etc}/libibverbs.d")
]] install_etc @ONLY)
install(CODE "${install_etc}")
