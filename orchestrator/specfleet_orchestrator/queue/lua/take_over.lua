-- Claims entries that were handed over, whose owner's lifeline is lost or whose lease has run out,
-- or that are the caller's own and unknown to it. Returns each one's id and deaths. XAUTOCLAIM
-- would not say whose it was.
local lane, deaths_of = unpack(KEYS)
local group, owner, nobody = unpack(ARGV, 1, 3)
local lease_ms, stray_ms = tonumber(ARGV[4]), tonumber(ARGV[5])
local quarantine_at, max_deaths, count = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local ttl_ms = ARGV[9]
local held, taken = {}, {}
for i = 10, #ARGV do held[ARGV[i]] = true end

local summary = redis.pcall('XPENDING', lane, group)
if summary.err then return taken end

local lost = {}
for _, consumer in ipairs(summary[4] or {}) do
  if consumer[1] ~= owner and is_lost(consumer[1], owner) then lost[consumer[1]] = true end
end

-- The owners that have died of an entry, each as its name and its lifeline's returns at the time.
-- The delivery count says how many there are, since a new token clears that. `suspect` is the
-- owner that has just gone, whose risky step may have added to the count already.
local function dead_owners(entry, num_counted, suspect)
  local next_written = string.gmatch(redis.call('HGET', deaths_of .. entry, 'owners') or '', '%S+')
  local dead = {}
  for n = 1, num_counted do
    local death = next_written() or (n == num_counted and suspect) or 'unknown:0'
    local name, returns = string.match(death, '(.*):(.*)')
    if lifeline(name).returns <= tonumber(returns) then dead[#dead + 1] = death end
  end
  return dead
end

local function take(entry, holder, has_died, is_sure, num_counted)
  local line = has_died and lifeline(holder)
  -- One that has just come back was cut off, and has not yet renewed its leases.
  local suspect = line and holder .. ':' .. (line.returns - (line.is_mending and 1 or 0))
  local dead = dead_owners(entry, num_counted, suspect)
  if line and not line.is_mending and #dead < quarantine_at and dead[#dead] ~= suspect then
    dead[#dead + 1] = suspect
  end
  -- The last death ends the request, so it waits for the lease: its owner may yet return.
  if #dead >= max_deaths and not is_sure then return end
  redis.call('XCLAIM', lane, group, owner, 0, entry, 'RETRYCOUNT', #dead + 1, 'JUSTID')
  if #dead > 0 then
    redis.call('HSET', deaths_of .. entry, 'owners', table.concat(dead, ' '))
    redis.call('PEXPIRE', deaths_of .. entry, ttl_ms)
  else
    redis.call('HDEL', deaths_of .. entry, 'owners')
  end
  taken[#taken + 1] = {entry, #dead}
end

local min_idle_ms = next(lost) and 0 or stray_ms
for _, row in ipairs(redis.call('XPENDING', lane, group, 'IDLE', min_idle_ms, '-', '+', summary[1])) do
  local entry, holder, idle_ms = row[1], row[2], row[3]
  local is_stray = holder == owner and not held[entry] and idle_ms >= stray_ms
  local is_free = holder == nobody or is_stray
  local has_expired = not is_free and holder ~= owner and idle_ms >= lease_ms
  if is_free or has_expired or lost[holder] then
    take(entry, holder, not is_free, is_free or has_expired, math.max(0, row[4] - 1))
    if #taken == count then break end
  end
end

-- Deleting a consumer deletes its pending entries, so only one with none goes.
for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', lane, group)) do
  local consumer = {}
  for i = 1, #flat, 2 do consumer[flat[i]] = flat[i + 1] end
  if consumer.pending == 0 and consumer.name ~= owner and consumer.idle >= lease_ms then
    redis.call('XGROUP', 'DELCONSUMER', lane, group, consumer.name)
  end
end
return taken
