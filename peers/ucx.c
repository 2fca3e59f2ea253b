/* Put, get and fetch-add straight on UCX. Set UCX_TLS and UCX_NET_DEVICES; see direct.h. */
#include "direct.h"

#include <ucp/api/ucp.h>

static ucp_worker_h worker;
static ucp_ep_h peer;
static ucp_rkey_h key;
static uint64_t base;
static const ucp_request_param_t PLAIN;

#define TRY(call) check((call) == UCS_OK, #call)

static volatile uint64_t *connect_peer(void) {
  static uint64_t words[WORDS], theirs[512];
  ucp_context_h context;
  ucp_address_t *address;
  ucp_mem_h memory;
  void *packed, *mine = words;
  size_t len;
  ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
  ucp_mem_map_params_t map = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = words, .length = sizeof words};
  ucp_ep_params_t remote = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)theirs};
  TRY(ucp_init(&features, 0, &context));
  TRY(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
  TRY(ucp_mem_map(context, &map, &memory));
  TRY(ucp_worker_get_address(worker, &address, &len));
  swap(address, len, theirs);
  TRY(ucp_ep_create(worker, &remote, &peer));
  TRY(ucp_rkey_pack(context, memory, &packed, &len));
  swap(packed, len, theirs);
  TRY(ucp_ep_rkey_unpack(peer, theirs, &key));
  swap(&mine, sizeof mine, theirs);
  base = theirs[0];
  return words;
}

static void progress(void) { ucp_worker_progress(worker); }

static void complete(ucs_status_ptr_t request) {
  check(!UCS_PTR_IS_ERR(request), "an operation");
  if (!request) return;
  ucs_status_t status;
  while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) progress();
  check(status == UCS_OK, "a completion");
  ucp_request_free(request);
}

static void put(int word, uint64_t value) {
  complete(ucp_put_nbx(peer, &value, 8, base + 8 * word, key, &PLAIN));
  complete(ucp_ep_flush_nbx(peer, &PLAIN));
}

static uint64_t get(int word) {
  uint64_t value;
  complete(ucp_get_nbx(peer, &value, 8, base + 8 * word, key, &PLAIN));
  return value;
}

static uint64_t fetch_add(int word, uint64_t value) {
  uint64_t old;
  ucp_request_param_t fetch = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                               .datatype = ucp_dt_make_contig(8),
                               .reply_buffer = &old};
  complete(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &value, 1, base + 8 * word, key, &fetch));
  return old;
}
