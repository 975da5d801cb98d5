#pragma once

#include <string>
#include <vector>

// What several commands report.
namespace verbshim::tools {

struct Libibverbs {
  std::string path;
  unsigned private_abi = 0;
  std::string provider_folder;
  std::string driver_folder;
};

struct Device {
  std::string name;
  std::string transport;
  std::string hardware;
};

struct Advice {
  std::string problem;
  std::string remedy;
};

enum class Format { text, json };

// Each command has a print_text() and a print_json() for its own report.
template <class Report>
void print(const Report& report, Format format) {
  format == Format::json ? print_json(report) : print_text(report);
}

}  // namespace verbshim::tools
