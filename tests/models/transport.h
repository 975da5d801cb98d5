#pragma once

#include "tests/models/fabric.h"

namespace model {

// Executes the send queue until it is empty or has to wait.
void run(Qp& qp);
// Puts the queue pair in the error state. Its flushes come later, as they do from an adapter.
void fail(Qp& qp);
void flush_later(Qp& qp);

}  // namespace model
