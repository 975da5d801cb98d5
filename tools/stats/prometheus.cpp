// The report in Prometheus' text format, as node_exporter's textfile collector takes it.
#include <algorithm>
#include <boost/locale/encoding_utf.hpp>
#include <cstdio>
#include <map>

#include "tools/output/text.h"
#include "tools/stats/stats.h"

namespace verbshim::tools {
namespace {

struct Metric {
  Counter Counters::*member;
  const char* name;
  const char* help;
};

constexpr auto kMetrics = std::to_array<Metric>({
    {&Counters::messages_received, "messages_received_total",
     "Messages received on emulated queues."},
    {&Counters::messages_sent, "messages_sent_total", "Messages sent on emulated queues."},
    {&Counters::bytes_copied, "copied_bytes_total", "Bytes that the plugin copied."},
    {&Counters::srq_empty, "srq_empty_total", "Messages that found no receive posted."},
    {&Counters::pinned_bytes, "pinned_bytes", "The plugin's own registered memory."},
    {&Counters::connections, "connections", "Pool connections that are open."},
    {&Counters::connects, "connects_total", "Pool connections that were made."},
    {&Counters::evictions, "evictions_total", "Pool connections that were closed to make room."},
    {&Counters::resends, "resends_total", "Messages that were sent again."},
    {&Counters::path_moves, "path_moves_total", "Moves of a peer host to another path."},
    {&Counters::members, "members", "Queue pairs that are attached to emulated SRQs."},
    {&Counters::staged_depth, "staged_depth", "Staged buffers granted to all members together."},
    {&Counters::rationed_members, "rationed_members",
     "Members that memory keeps below full depth."},
    {&Counters::ran_dry, "ran_dry_total",
     "Times that a rationed member was seen with no free buffer."},
});
static_assert(std::ranges::equal(kMetrics, kCounterFields, {}, &Metric::member,
                                 &CounterField::member));

// By their labels. A collector drops the whole file if two series have the same ones, which any
// user's process could bring about, so such series are added up.
using Series = std::map<std::string, uint64_t>;

// The same goes for a byte that is not UTF-8.
std::string valid_text(const std::string& text) {
  return harmless(boost::locale::conv::utf_to_utf<char>(text));
}

std::string label(const char* name, const std::string& value) {
  std::string text = std::string(name) + "=\"";
  for (const char c : valid_text(value)) {
    if (c == '"' || c == '\\') text += '\\';
    text += c;
  }
  return text + '"';
}

std::string labels_of(const ProcessCounters& process, const DeviceCounters& device) {
  return '{' + label("pid", std::to_string(process.pid)) + ',' + label("program", process.program) +
         ',' + label("device", device.device) + '}';
}

void print_metric(const char* name, const char* help, bool is_total, const Series& series) {
  if (series.empty()) return;
  printf("# HELP verbshim_%s %s\n", name, help);
  printf("# TYPE verbshim_%s %s\n", name, is_total ? "counter" : "gauge");
  for (const auto& [labels, value] : series) {
    printf("verbshim_%s%s %s\n", name, labels.c_str(), std::to_string(value).c_str());
  }
}

// `value_of` may give nothing for a device.
template <typename ValueOf>
Series collect(const StatsReport& report, ValueOf value_of) {
  Series series;
  for (const ProcessCounters& process : report.processes) {
    for (const DeviceCounters& device : process.devices) {
      if (const auto value = value_of(device)) series[labels_of(process, device)] += *value;
    }
  }
  return series;
}

// A series for each peer would be too many, so peers are only counted.
std::optional<uint64_t> moved_peers(const DeviceCounters& device) {
  if (device.paths.empty()) return std::nullopt;
  return std::ranges::count_if(device.paths, [&](const PeerPath& path) {
    return path.device != device.device || path.remote != path.peer;
  });
}

}  // namespace

void print_prometheus(const StatsReport& report) {
  for (const Advice& advice : report.problems) print_line("# " + valid_text(advice.problem));
  print_metric("processes", "Processes that have counters.", false,
               {{"", report.processes.size()}});
  print_metric("unreadable_processes", "Processes whose counters this version cannot read.", false,
               {{"", report.unreadable_processes}});
  for (size_t i = 0; i < kMetrics.size(); ++i) {
    print_metric(kMetrics[i].name, kMetrics[i].help, kCounterFields[i].is_total,
                 collect(report, [i](const DeviceCounters& device) { return device.values[i]; }));
  }
  print_metric("moved_peers", "Peers that are reached through a standby at either end.", false,
               collect(report, moved_peers));
}

}  // namespace verbshim::tools
