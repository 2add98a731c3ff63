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
-- A field of a session's hash, or '' if it is missing or the key is no hash.
local function field(key, which)
  local value = redis.pcall('HGET', key, which)
  return type(value) == 'string' and value or ''
end
local function row(each)
  local key = 'rwkv7:session:' .. each
  return {{each, field(key, 'at'), call('ZSCORE', 'rwkv7:updated', each) or '0', field(key, 'record')}}
end
{body}"""


def _reading(body: str) -> str:
    return _script("no-writes,no-cluster", body)


def _listing(names: str, prefix: str) -> str:
    return _reading(f"""
local rows = {{}}
for at, each in ipairs({names}) do rows[at] = row({prefix} .. each) end
return rows""")


# Each script takes an owner and an id, and then what its comment says.

# The first turn, and the one to stop at.
READ = _reading("""
if call('EXISTS', session) == 0 and not call('ZSCORE', 'rwkv7:updated', name) then return {} end
local found = {row(name)}
local fields = redis.pcall('HLEN', session)  -- more than it has turns, unless several are missing
for number = tonumber(ARGV[3]), math.min(tonumber(ARGV[4]), tonumber(fields) or 0) - 1 do
  found[#found + 1] = field(session, number)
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

# A deadline; `at` as it has to be and as it is to become; the record and its time; the first turn's number;
# 1 if stored turns are dropped, or else 0; the turns.
COMMIT = _script(
    "no-cluster",
    f"""
local deadline, before, after, record, updated, first, shortens = unpack(ARGV, 3, 9)
local at, stored = unpack(call('HMGET', session, 'at', 'record'))
if (at or '') ~= before then return stored == record and {WRITTEN_BEFORE} or {CHANGED} end
local now = call('TIME')
if now[1] + now[2] / 1e6 > tonumber(deadline) then return {LATE} end

local last = call('HLEN', session)
for number = tonumber(first), math.huge do
  local turn = call('HGET', session, number)
  if turn then
    call('HDEL', session, number, 'key:' .. turn:match('%S*'))
  elseif shortens == '0' or number > last then  -- a damaged log may have a gap
    break
  end
end
for index = 10, #ARGV do
  local number, key = first + index - 10, ARGV[index]:match('%S*')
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

# What `at` has to start with, if it is followed by a space.
DELETE = _script(
    "allow-oom,no-cluster",
    f"""
if (field(session, 'at') .. ' '):sub(1, #ARGV[3]) ~= ARGV[3] then return {CHANGED} end
call('UNLINK', session)
call('ZREM', 'rwkv7:ids:' .. owner, id)
call('ZREM', 'rwkv7:recent:' .. owner, id)
call('ZREM', 'rwkv7:updated', name)
return {WRITTEN}""",
)
