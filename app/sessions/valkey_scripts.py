"""How turn logs lie in Valkey, and the Lua scripts that make each call of a store atomic.

This is a stored format. After `rwkv7:`, its keys are:

    format            The version.
    session:OWNER/ID  A hash. `at` is "GROUP VERSION", and `record` the session as JSON. `0`, `1`… are its turns, each
                      "KEY JSON" with its idempotency key or none. `key:KEY` is the number of the turn with that key.
    ids:OWNER         The owner's ids, sorted.
    recent:OWNER      The same, scored by the time of their last change.
    updated           Every OWNER/ID, scored likewise.
"""

FORMAT = 1
NEWER = "NEWERFORMAT"  # begins an error, and is followed by the version

WRITTEN, CHANGED, WRITTEN_BEFORE, LATE = range(4)  # how a write ends


def _script(flags: str, body: str) -> str:
    # With this first line, a full Valkey refuses a script before it starts, never half-way.
    return f"""#!lua flags={flags}
local call = redis.call
local format = call('GET', 'rwkv7:format')
if format and format ~= '{FORMAT}' then return redis.error_reply('{NEWER} ' .. format) end
local owner, id = ARGV[1], ARGV[2]
local name = owner .. '/' .. id
local session = 'rwkv7:session:' .. name
{body}"""


def _reading(body: str) -> str:
    return _script("no-writes,no-cluster", body)


def _listing(names: str, prefix: str) -> str:
    return _reading(f"""
local records = {{}}
for at, each in ipairs({names}) do records[at] = call('HGET', 'rwkv7:session:' .. {prefix} .. each, 'record') end
return records""")


# Each script takes an owner and an id, and then what its comment says.

# The first turn, and the one to stop at.
READ = _reading("""
local found = {call('HGET', session, 'record')}
for number = tonumber(ARGV[3]), tonumber(ARGV[4]) - 1 do
  local turn = call('HGET', session, number)
  if not turn then break end
  found[#found + 1] = turn
end
return found""")

# The group, and the idempotency key.
KEYED_TURN = _reading("""
local at, number = unpack(call('HMGET', session, 'at', 'key:' .. ARGV[4]))
return number and at:match('%S+') == ARGV[3] and call('HGET', session, number)""")

COUNT = _reading("return call('ZCARD', 'rwkv7:ids:' .. owner)")

# The limit.
PAGE = _listing("call('ZRANGE', 'rwkv7:ids:' .. owner, '(' .. id, '+', 'BYLEX', 'LIMIT', 0, ARGV[3])", "owner .. '/'")

# The limit, and the latest time. Sessions of exactly that time come on top of the limit.
RECENT = _listing(
    """call('ZRANGE', 'rwkv7:recent:' .. owner, ARGV[4], '-inf', 'BYSCORE', 'REV',
  'LIMIT', 0, ARGV[3] + call('ZCOUNT', 'rwkv7:recent:' .. owner, ARGV[4], ARGV[4]))""",
    "owner .. '/'",
)

# The limit, and the time to stay before.
IDLE = _listing("call('ZRANGE', 'rwkv7:updated', '-inf', '(' .. ARGV[4], 'BYSCORE', 'LIMIT', 0, ARGV[3])", "''")

# A deadline; `at` as it has to be and as it is to become; the record and its time; the first turn's number; the turns.
COMMIT = _script(
    "no-cluster",
    f"""
local deadline, before, after, record, updated, first = unpack(ARGV, 3, 8)
local at, stored = unpack(call('HMGET', session, 'at', 'record'))
if (at or '') ~= before then return stored == record and {WRITTEN_BEFORE} or {CHANGED} end
local now = call('TIME')
if now[1] + now[2] / 1e6 > tonumber(deadline) then return {LATE} end

for number = tonumber(first), math.huge do
  local turn = call('HGET', session, number)
  if not turn then break end
  call('HDEL', session, number, 'key:' .. turn:match('%S*'))
end
for index = 9, #ARGV do
  local number, key = first + index - 9, ARGV[index]:match('%S*')
  call('HSET', session, number, ARGV[index])
  if key ~= '' then call('HSET', session, 'key:' .. key, number) end
end
call('HSET', session, 'at', after, 'record', record)
call('ZADD', 'rwkv7:recent:' .. owner, updated, id)
call('ZADD', 'rwkv7:updated', updated, name)
if not at then call('ZADD', 'rwkv7:ids:' .. owner, 0, id) end
if not format then call('SET', 'rwkv7:format', '{FORMAT}') end
return {WRITTEN}""",
)

# `at` as it has to be, and the record.
AMEND = _script(
    "no-cluster", "if call('HGET', session, 'at') == ARGV[3] then call('HSET', session, 'record', ARGV[4]) end"
)

# `at` as it has to be.
DELETE = _script(
    "allow-oom,no-cluster",
    f"""
if call('HGET', session, 'at') ~= ARGV[3] then return {CHANGED} end
call('UNLINK', session)
call('ZREM', 'rwkv7:ids:' .. owner, id)
call('ZREM', 'rwkv7:recent:' .. owner, id)
call('ZREM', 'rwkv7:updated', name)
return {WRITTEN}""",
)
