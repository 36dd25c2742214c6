// A plug-in for QEMU 10 that counts executed instructions, for a program with one thread.
// The guest asks for a reading by closing the descriptor READING, which no process has.
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define READING -7777
#define SYS_CLOSE 57  // On 64-bit Arm.
#define INLINE_ADD 0

// The part of qemu-plugin.h that this needs. QEMU's package lacks the file.
struct qemu_plugin_tb;
struct qemu_plugin_scoreboard;
struct slot {
  struct qemu_plugin_scoreboard *board;
  size_t offset;
};
typedef void translated_fn(uint64_t plugin, struct qemu_plugin_tb *block);
typedef void syscall_fn(uint64_t plugin, unsigned cpu, int64_t call, uint64_t first_argument);
extern struct qemu_plugin_scoreboard *qemu_plugin_scoreboard_new(size_t bytes);
extern uint64_t qemu_plugin_u64_sum(struct slot);
extern size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb *);
extern void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, translated_fn *);
extern void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, syscall_fn *);
extern void qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(struct qemu_plugin_tb *, int operation,
                                                              struct slot, uint64_t amount);

const int qemu_plugin_version = 4;
static struct slot executed;

static void count_each_run(uint64_t plugin, struct qemu_plugin_tb *block) {
  size_t length = qemu_plugin_tb_n_insns(block);
  qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(block, INLINE_ADD, executed, length);
}

static void print_if_asked(uint64_t plugin, unsigned cpu, int64_t call, uint64_t descriptor) {
  if (call == SYS_CLOSE && (int)descriptor == READING) {
    dprintf(1, "%llu\n", (unsigned long long)qemu_plugin_u64_sum(executed));
  }
}

int qemu_plugin_install(uint64_t plugin, const void *emulator, int count, char **arguments) {
  executed.board = qemu_plugin_scoreboard_new(sizeof(uint64_t));
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, count_each_run);
  qemu_plugin_register_vcpu_syscall_cb(plugin, print_if_asked);
  return 0;
}
