#include <ucp/api/ucp.h>

#include <ucm/api/ucm.h>
#include <ucs/debug/log_def.h>
