-- The start of open.lua and append.lua: who may write a result stream.
local lane, results, claims, deaths, requests, batch, attachment, replies = unpack(KEYS)
local group, owner, entry, key, id, digest = unpack(ARGV, 1, 6)
local NOT_OWNER, REPEAT, ID_IN_USE = -1, -2, -3
local claim = key .. ' ' .. digest

-- An entry's row in the pending list: its id, owner, idle time and delivery count.
local function pending(stream, entry_id)
  return redis.pcall('XPENDING', stream, group, entry_id, entry_id, 1)[1]
end

local function field(event, name)
  for i = 1, #event[2], 2 do
    if event[2][i] == name then return event[2][i + 1] end
  end
end

local function settle()
  redis.call('XACK', lane, group, entry)
  redis.call('XDEL', lane, entry)
  redis.call('DEL', deaths)
  if redis.call('HGET', claims, id) == claim then redis.call('HDEL', claims, id) end
end

-- Where the stream ends, and its last checksum. Not by XLEN: a reader may have deleted events.
local function tail()
  local last = redis.pcall('XREVRANGE', results, '+', '-', 'COUNT', 1)
  if last.err then return nil end
  if not last[1] then return 0, '' end
  return tonumber(string.match(last[1][1], '^%d+')), field(last[1], 'crc') or ''
end

-- The entry that has the id, and the digest of its body.
local function holder(length)
  local other, its_digest = string.match(redis.call('HGET', claims, id) or '', '(%S+) (%S+)')
  if other then
    local in_batch = string.match(other, '^batch:(.*)')
    if pending(in_batch and batch or requests, in_batch or other) then return other, its_digest end
  end
  if length == 0 then return key, digest end
  local first = redis.call('XRANGE', results, '-', '+', 'COUNT', 1)[1]
  return field(first, 'entry_id'), field(first, 'digest')
end

-- Nothing, if the id is this entry's to write under.
local function refusal(length)
  if length then
    local other, its_digest = holder(length)
    if its_digest == digest then
      if other == key and redis.call('TTL', results) < 0 then return nil end
      settle()
      return REPEAT
    end
  end
  if id ~= key then return ID_IN_USE end
  redis.call('DEL', results) -- an entry id has no other place for its answer
end

local lease = pending(lane, entry)
local is_owner = lease and lease[2] == owner
