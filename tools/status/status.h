#pragma once

#include "tools/exit_code.h"
#include "tools/reports.h"

namespace verbshim::tools {

struct StatusRequest {
  std::string device;   // Empty for all.
  std::string program;  // Empty for one that no section names.
  std::string target;   // The program after "--", whose libraries are to be used. May be empty.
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

struct TargetState {
  std::string binary;  // Empty if no program was named.
  bool links_libibverbs = false;
};

struct StatusReport {
  TargetState target;
  Libibverbs libibverbs;  // Its path is empty if the target has none.
  std::string plugin;     // The file that programs load; empty if they load none.
  std::vector<DeviceStatus> devices;
  std::string settings_file;
  bool settings_file_exists = false;
  std::vector<SettingState> settings;
  std::vector<Advice> problems;
};

struct DeviceSettings {
  std::string device;
  std::string file;
  std::vector<SettingState> settings;
};

struct ProcessReport {
  int pid = 0;
  std::string program;
  std::vector<DeviceSettings> devices;  // Those that it has opened.
  std::vector<Advice> problems;
};

struct FileReport {
  std::string path;
  bool exists = false;
  std::vector<Advice> problems;
};

ExitCode status(const StatusRequest& request, Format format);
// The settings that a running process loaded.
ExitCode process_status(int pid, Format format);
// Looks at nothing but the file: no device, no plugin and no variable.
ExitCode check_settings_file(const std::string& path, Format format);

// Leaves `advice` out if it only repeats one of `problems`.
void add_once(std::vector<Advice>& problems, const Advice& advice);

void print_text(const StatusReport& report);
void print_json(const StatusReport& report);
void print_text(const ProcessReport& report);
void print_json(const ProcessReport& report);
void print_text(const FileReport& report);
void print_json(const FileReport& report);

}  // namespace verbshim::tools
