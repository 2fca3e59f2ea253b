/* Put, get and fetch-add straight on libfabric, over loopback. It takes the layer that has atomics; see direct.h. */
#include "direct.h"

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <string.h>

static struct fid_ep *endpoint;
static struct fid_cq *queue;
static fi_addr_t peer;
static int completed;

#define TRY(call) check((call) == 0, #call)

static volatile uint64_t *connect_peer(void) {
  static uint64_t words[WORDS];
  struct fi_info *hints = fi_allocinfo(), *info;
  struct fid_fabric *fabric;
  struct fid_domain *domain;
  struct fid_av *addresses;
  struct fid_mr *region;
  hints->caps = FI_RMA | FI_ATOMIC, hints->ep_attr->type = FI_EP_RDM, hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  hints->domain_attr->threading = FI_THREAD_DOMAIN, hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->fabric_attr->prov_name = strdup("net;ofi_rxm");
  if (fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", 0, FI_SOURCE, hints, &info)) {
    hints->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
    TRY(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", 0, FI_SOURCE, hints, &info));
  }
  TRY(fi_fabric(info->fabric_attr, &fabric, 0));
  TRY(fi_domain(fabric, info, &domain, 0));
  TRY(fi_av_open(domain, &(struct fi_av_attr){0}, &addresses, 0));
  TRY(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &queue, 0));
  TRY(fi_endpoint(domain, info, &endpoint, 0));
  TRY(fi_ep_bind(endpoint, &addresses->fid, 0));
  TRY(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV));
  TRY(fi_enable(endpoint));
  TRY(fi_mr_reg(domain, words, sizeof words, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, 0));
  char mine[4096], theirs[4096];
  size_t len = sizeof mine;
  TRY(fi_getname(&endpoint->fid, mine, &len));
  swap(mine, len, theirs);
  check(fi_av_insert(addresses, theirs, 1, &peer, 0, 0) == 1, "fi_av_insert");
  return words;
}

static void progress(void) {
  struct fi_cq_entry entry;
  ssize_t count = fi_cq_read(queue, &entry, 1);
  check(count == 1 || count == -FI_EAGAIN, "fi_cq_read");
  completed |= count == 1;
}

#define COMPLETE(call)                                      \
  do {                                                      \
    ssize_t status;                                         \
    while ((status = (call)) == -FI_EAGAIN) progress();     \
    check(status == 0, #call);                              \
    for (completed = 0; !completed;) progress();            \
  } while (0)

static void put(int word, uint64_t value) { COMPLETE(fi_write(endpoint, &value, 8, 0, peer, 8 * word, 0, 0)); }

static uint64_t get(int word) {
  uint64_t value;
  COMPLETE(fi_read(endpoint, &value, 8, 0, peer, 8 * word, 0, 0));
  return value;
}

static uint64_t fetch_add(int word, uint64_t value) {
  uint64_t old;
  COMPLETE(fi_fetch_atomic(endpoint, &value, 1, 0, &old, 0, peer, 8 * word, 0, FI_UINT64, FI_SUM, 0));
  return old;
}
