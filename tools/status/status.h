#pragma once

#include "tools/exit_code.h"
#include "tools/reports.h"

namespace verbshim::tools {

struct StatusRequest {
  std::string device;   // Empty for all.
  std::string program;  // Empty for one that no section names.
};

struct FeatureState {
  std::string feature;
  std::string state;   // native, emulated, off or unknown
  std::string reason;  // For the last two, and where an emulation is limited.
};

struct SettingState {
  std::string key;
  std::string value;
  std::string origin;

  bool operator==(const SettingState&) const = default;
};

struct DeviceStatus {
  Device device;
  std::vector<FeatureState> features;
  std::vector<SettingState> settings;
};

struct StatusReport {
  Libibverbs libibverbs;
  std::string plugin;  // The file that programs load; empty if they load none.
  std::vector<DeviceStatus> devices;
  std::string settings_file;
  bool settings_file_exists = false;
  std::vector<SettingState> settings;
  std::vector<Advice> problems;
};

ExitCode status(const StatusRequest& request, Format format);

void print_text(const StatusReport& report);
void print_json(const StatusReport& report);

}  // namespace verbshim::tools
