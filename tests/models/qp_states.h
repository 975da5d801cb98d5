#pragma once

#include "tests/models/fabric.h"

namespace model {

// Takes the queue pair to the state that a modify asks for, as its driver would. Returns an errno.
int change_state(Qp& qp, ibv_qp_state next, const DriverData& data);

}  // namespace model
