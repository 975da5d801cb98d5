target_sources(verbshim_command PRIVATE connection_manager.cpp connections.cpp route.cpp traffic.cpp
               workbench.cpp)
