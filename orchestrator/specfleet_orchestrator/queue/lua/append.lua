-- Appends events if the caller owns the entry and the stream ends with the event that the caller
-- expects. Returns a status, or where the stream ends now and its last checksum; after the last
-- event, also when the stream expires.
local after, expected, ttl = tonumber(ARGV[7]), ARGV[8], tonumber(ARGV[9])

-- Someone trimmed a running request's entry. Nobody can take it over, so its writer may finish.
local is_trimmed = not lease and after > 0 and redis.call('TTL', results) == -1
  and not redis.call('XRANGE', lane, entry, entry)[1]
if not (is_owner or is_trimmed) then return {NOT_OWNER} end

if after == 0 then
  local status = refusal((tail()))
  if status then return {status} end
  -- A new primary may have given our entry's id to another request, whose lease we then hold.
  if redis.call('HGET', claims, id) ~= claim then return {NOT_OWNER} end
end
local length, crc = tail()
if not length then return {ID_IN_USE} end
if length ~= after or crc ~= expected then return {length, crc} end

-- An emptied stream would refuse the ids that it once held.
if length == 0 then redis.call('DEL', results) end
-- Each event is its number of arguments, then its names and values.
local from, to = nil, 9
while to < #ARGV do
  from, to = to + 2, to + 1 + tonumber(ARGV[to + 1])
  length = length + 1
  redis.call('XADD', results, string.format('%d-0', length), unpack(ARGV, from, to))
end

if ttl > 0 then
  if replies then
    -- A key of another type must not keep the request from ending.
    redis.pcall('XADD', replies, '*', 'id', id, unpack(ARGV, from, to))
  end
  redis.call('EXPIRE', results, ttl)
  redis.call('EXPIRE', attachment, ttl)
  settle()
  return {length, ARGV[to], tonumber(redis.pcall('PEXPIRETIME', results)) or 0}
elseif is_owner and lease[4] > 1 and length > 1 then
  redis.call('XCLAIM', lane, group, owner, 0, entry, 'RETRYCOUNT', 1, 'JUSTID') -- see leases.py
end
return {length, ARGV[to]}
