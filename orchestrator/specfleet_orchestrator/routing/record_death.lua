-- Writes a worker's death down against a request, and takes back those of workers that have
-- returned. Returns the number of deaths at this place, and how many of them may yet be false.
local deaths, members = unpack(KEYS)
local place, name, ttl_s = unpack(ARGV)

local function has_record(worker) return redis.call('EXISTS', members .. worker) == 1 end

local line = lifeline(name)
local is_gone = line.is_lost or not (has_record(name) or line.is_mending)
if is_gone and not has_record(name .. ':stopped') then
  redis.call('HSET', deaths, place .. name, line.returns)
  redis.call('EXPIRE', deaths, ttl_s)
end

local fields, count, unsure = redis.call('HGETALL', deaths), 0, 0
for i = 1, #fields, 2 do
  if string.sub(fields[i], 1, #place) == place then
    local worker = string.sub(fields[i], #place + 1)
    line = lifeline(worker)
    if line.returns > tonumber(fields[i + 1]) then
      redis.call('HDEL', deaths, fields[i])
    else
      count = count + 1
      if line.is_lost and has_record(worker) then unsure = unsure + 1 end
    end
  end
end
return {count, unsure}
